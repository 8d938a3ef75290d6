"""An end-to-end test of the first notebook, in JupyterLab and Chromium."""

import json
import os
import re
import secrets
import socket
import subprocess
import sys
import time
from pathlib import Path

import nbformat
import pytest

NOTEBOOK = Path(__file__).parents[1] / "notebooks" / "01-first-surrogate.ipynb"
TIMEOUT_SECONDS = 300  # for each step
EXPECTED_HINT = (
    "Not yet. Subtract the GP's prediction from the simulator's result, both at the GP's best strength."
)
SETTINGS = {
    "apputils-extension/notification": {"fetchNews": "false", "checkForUpdates": False},
    "notebook-extension/tracker": {"windowingMode": "none"},  # keeps off-screen cells in the DOM
}


def create_isolated_environment(home):
    """Environment variables that isolate JupyterLab and its kernel from the user's settings."""
    for plugin, values in SETTINGS.items():
        path = home / "settings" / "@jupyterlab" / f"{plugin}.jupyterlab-settings"
        path.parent.mkdir(parents=True)
        path.write_text(json.dumps(values))
    directories = {
        "IPYTHONDIR": "ipython",
        "JUPYTER_CONFIG_DIR": "config",
        "JUPYTER_DATA_DIR": "data",
        "JUPYTER_RUNTIME_DIR": "runtime",
        "JUPYTERLAB_SETTINGS_DIR": "settings",
        "JUPYTERLAB_WORKSPACES_DIR": "workspaces",
    }
    inherited = {name: value for name, value in os.environ.items() if name != "MPLBACKEND"}
    return inherited | {name: str(home / directory) for name, directory in directories.items()}


def find_free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def wait_for_port(server, runtime):
    """Return the port in the server's runtime file, once it accepts connections."""
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while server.poll() is None and time.monotonic() < deadline:
        try:
            port = json.loads(next(runtime.glob("jpserver-*.json")).read_text())["port"]
            socket.create_connection(("127.0.0.1", port), timeout=5).close()
            return port
        except (StopIteration, ValueError, OSError):  # not written, half written, or not listening yet
            time.sleep(0.2)
    pytest.fail("JupyterLab did not start. Its log is in the captured output.")


@pytest.fixture
def notebook(tmp_path):
    """A copy without outputs, so that whatever the page shows was computed just now."""
    copy = nbformat.read(NOTEBOOK, 4)
    for cell in copy.cells:
        if cell.cell_type == "code":
            cell.outputs = []
            cell.execution_count = None
            cell.source = cell.source.replace(
                "prediction_error = None", "prediction_error = 50"
            )  # a wrong answer
    path = tmp_path / "course" / NOTEBOOK.name
    path.parent.mkdir()
    nbformat.write(copy, path)
    return path


@pytest.fixture
def notebook_url(notebook, tmp_path):
    token = secrets.token_hex(16)
    command = [
        *(sys.executable, "-m", "jupyterlab", "--no-browser", "--allow-root"),
        *("--ip=127.0.0.1", f"--port={find_free_port()}"),
        "--ServerApp.terminals_enabled=False",
        "--LanguageServerManager.autodetect=False",
        "--LabApp.news_url=None",
        "--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate",
        "--LabApp.extension_manager=readonly",
    ]
    environment = create_isolated_environment(tmp_path) | {"JUPYTER_TOKEN": token}
    server = subprocess.Popen(command, cwd=notebook.parent, env=environment, stdin=subprocess.DEVNULL)
    try:
        port = wait_for_port(server, tmp_path / "runtime")
        yield f"http://127.0.0.1:{port}/lab/tree/{notebook.name}?token={token}"
    finally:
        server.terminate()  # it stops its kernel first; a kernel also exits once its server is gone
        try:
            server.wait(60)
        except subprocess.TimeoutExpired:
            server.kill()
            server.wait()


@pytest.fixture
def page(browser):
    page = browser.new_page(viewport={"width": 1400, "height": 1000})
    page.set_default_timeout(1000 * TIMEOUT_SECONDS)
    return page


def run_all_cells(page):
    idle = page.locator(".jp-Notebook-ExecutionIndicator[data-status=idle]")
    page.locator("#jp-main-statusbar").get_by_text(re.compile(r"Python 3.*\| Idle")).wait_for()
    page.get_by_role("menuitem", name="Run", exact=True).click()
    page.locator(".lm-Menu [data-command='runmenu:run-all']").click()
    prompts = page.locator(".jp-CodeCell .jp-InputArea-prompt:visible")  # a collapsed cell shows no number
    last = prompts.last.filter(has_text=re.compile(r"\d"))
    errors = page.locator(".jp-OutputArea [data-mime-type='application/vnd.jupyter.stderr']")
    last.or_(errors).first.wait_for()
    idle.wait_for()
    return errors


def test_a_wrong_answer_shows_a_hint_and_the_slider_redraws_the_figure(page, notebook_url):
    page.goto(notebook_url)
    errors = run_all_cells(page)
    assert errors.all_inner_texts() == []

    check = page.locator(".jp-CodeCell", has_text="# Check of exercise 1")
    hint = check.locator(".jp-OutputArea-output")
    assert hint.is_visible() and hint.inner_text().strip() == EXPECTED_HINT
    assert "assert" not in check.inner_text()  # the check's source is collapsed

    widget = page.locator(".widget-interact").first
    figure = widget.locator("img")
    readout = widget.locator(".widget-readout").first
    image_source = figure.get_attribute("src")
    power = readout.inner_text()
    assert image_source.startswith("data:image/png")

    widget.get_by_role("slider").first.press("End")
    changed = "([widget, old]) => (widget.querySelector('img')?.src ?? old) !== old"
    page.wait_for_function(changed, arg=[widget.element_handle(), image_source])
    assert float(readout.inner_text()) > float(power)
    assert figure.get_attribute("src") != image_source
    assert errors.all_inner_texts() == []
