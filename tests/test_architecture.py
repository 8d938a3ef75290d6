import ast
from graphlib import TopologicalSorter
from importlib.util import resolve_name
from pathlib import Path

import pytest

import surrogates

ROOT = Path(surrogates.__file__).parent
LAYERS = [
    "checks exercises process progress serialization",
    "numerics metrics simulators",
    "preprocessing",
    "uncertainty",
    "base",
    "models",
    "io plots papers",
    "reports",
    "study",
    "cli",
]
LAYER = {part: i for i, parts in enumerate(LAYERS) for part in parts.split()}
MODULES = {".".join(path.relative_to(ROOT).with_suffix("").parts): path for path in ROOT.rglob("*.py")}


def find_imports(module, source):
    """The package's modules that this source imports, in whatever form and wherever in the file."""
    package = f"surrogates.{module}".rpartition(".")[0]
    names = set()
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            names |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            parent = resolve_name("." * node.level + (node.module or ""), package)
            names |= {f"{parent}.{alias.name}" for alias in node.names} | {parent}
    internal = {name.removeprefix("surrogates.") for name in names if name.startswith("surrogates.")}
    internal = {surrogates._MODULE_BY_NAME.get(name, name) for name in internal}
    return {found for name in internal for found in (name, f"{name}.__init__") if found in MODULES} - {module}


def find_upward_imports(module, source):
    own = module.partition(".")[0]
    others = {name.partition(".")[0] for name in find_imports(module, source)} - {own}
    return [other for other in others if LAYER[other] >= LAYER[own]]


def test_imports_run_one_way():
    sources = {module: path.read_bytes() for module, path in MODULES.items() if module != "__init__"}
    violations = {module: find_upward_imports(module, source) for module, source in sources.items()}
    assert {module: parts for module, parts in violations.items() if parts} == {}
    graph = {module: find_imports(module, source) for module, source in sources.items()}
    assert len(list(TopologicalSorter(graph).static_order())) == len(sources)  # it raises on a cycle


@pytest.mark.parametrize(
    "line",
    [
        "import surrogates.study.compare",
        "from surrogates.study.design import design",
        "from surrogates import compare",
        "from surrogates import study",
        "def f():\n    from ..study import design",
    ],
)
def test_every_form_of_import_is_detected(line):
    assert find_upward_imports("models.idw", line) == ["study"]
