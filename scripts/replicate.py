"""Runs the replication notebooks from scratch, and prints the papers' tables beside ours.

The executed copies, with their figures, go to build/. Other notebooks may be named as arguments.
"""

import sys
from pathlib import Path

import nbformat
from nbclient import NotebookClient

ROOT = Path(__file__).parents[1]
SET_DISPLAY_WIDTH = "import pandas; pandas.set_option('display.width', 120, 'display.max_columns', 20)"

for name in sys.argv[1:] or ["02-shin-sargent-goel", "05-de-mulder"]:
    notebook = nbformat.read(ROOT / "notebooks" / f"{name}.ipynb", as_version=4)
    print(f"\n{notebook.cells[0].source.splitlines()[0].lstrip('# ')}\nRunning {name}.ipynb ...", flush=True)
    notebook.cells.insert(0, nbformat.v4.new_code_cell(SET_DISPLAY_WIDTH))
    NotebookClient(notebook, extra_arguments=["--IPKernelApp.log_level=ERROR"]).execute()
    del notebook.cells[0]
    for cell in notebook.cells:
        if "headline" in cell.metadata.get("tags", []):
            for output in cell.outputs:
                print("\n" + (output.get("text") or output.data["text/plain"]).rstrip())
    (ROOT / "build").mkdir(exist_ok=True)
    nbformat.write(notebook, ROOT / "build" / f"{name}.ipynb")
    print(f"\nThe figures and the explanations are in build/{name}.ipynb.")
