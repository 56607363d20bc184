"""Drive one JupyterLab in one Chromium, shared by all the tests in this folder.

    from playwright.sync_api import expect

    def test_meter(lab):
        notebook = lab.open("meter = Meter()\\nmeter", "meter.measure()")  # Or lab.open_file(path).
        notebook.run_all()  # Fails if a cell raises. Or: start_all(), click around, finish().
        meter = notebook.output(0).locator(".amp-meter")
        meter.get_by_role("button", name="Zero").click()
        expect(meter).to_have_attribute("data-value", "0")
        assert notebook.evaluate("meter.value") == 0
        lab.screenshots("meter", meter)  # build/screenshots/meter-light.png and meter-dark.png

Each notebook gets a fresh kernel. After each test the `lab` fixture closes the notebooks, restores
the light theme, and fails if a script threw or if the page asked another origin for anything.
Wait on state that the widget writes, never on a sleep. `lab.page` is the Playwright page.
"""

import contextlib
import itertools
import json
import os
import secrets
import shutil
import subprocess
import sys
import time
from pathlib import Path

import nbformat
from playwright.sync_api import expect, sync_playwright

ROOT = Path(__file__).resolve().parents[2]
SCREENSHOTS = ROOT / "build" / "screenshots"
TIMEOUT_SECONDS = 120
_WINDOW = {"width": 1280, "height": 1100}
_CHROMIUM_FLAGS = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-quic",
    "--disable-sync",
]
_SETTINGS = {
    # Cells that are scrolled out of sight must exist too.
    "notebook-extension/tracker": {"windowingMode": "none"},
    "apputils-extension/notification": {"fetchNews": "false"},
    "docmanager-extension/plugin": {"autosave": False},
}
OFFLINE_FLAGS = [
    "--no-browser",
    "--ip=127.0.0.1",
    "--LabApp.news_url=None",
    "--LabApp.extension_manager=readonly",
    "--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate",
]


def find_chromium():
    """The path of a Chromium or Chrome on PATH, or None."""
    names = ["chromium", "chromium-browser", "google-chrome"]
    return next(filter(None, map(shutil.which, names)), None)


def private_environment(home):
    """An environment in which Jupyter keeps its files under `home` and imports this checkout."""
    folders = [
        "IPYTHONDIR",
        "JUPYTER_CONFIG_DIR",
        "JUPYTER_DATA_DIR",
        "JUPYTER_RUNTIME_DIR",
        "JUPYTERLAB_SETTINGS_DIR",
        "JUPYTERLAB_WORKSPACES_DIR",
    ]
    inherited = {name: value for name, value in os.environ.items() if name != "JUPYTER_TOKEN"}
    return inherited | {name: str(home / name) for name in folders} | {"PYTHONPATH": str(ROOT)}


@contextlib.contextmanager
def running_server(command, *, home, environment):
    """Run a command that starts JupyterLab, and give the server's `url`, `token` and `root_dir`."""
    log = home / "jupyterlab.log"
    with log.open("w") as output:
        process = subprocess.Popen(
            command, env=environment, stdin=subprocess.DEVNULL, stdout=output, stderr=output
        )
    try:
        deadline = time.monotonic() + TIMEOUT_SECONDS
        while "is running at" not in log.read_text():
            assert process.poll() is None and time.monotonic() < deadline, log.read_text()
            time.sleep(0.1)
        (description,) = (home / "JUPYTER_RUNTIME_DIR").glob("jpserver-*.json")
        yield json.loads(description.read_text())
    finally:
        process.terminate()
        try:
            process.wait(timeout=30)
        except subprocess.TimeoutExpired:
            process.kill()


@contextlib.contextmanager
def running_lab(home):
    """Start JupyterLab and Chromium, with all their files under `home`, and give a `Lab`."""
    environment = private_environment(home) | {"JUPYTER_TOKEN": secrets.token_hex(16)}
    for plugin, values in _SETTINGS.items():
        path = home / "JUPYTERLAB_SETTINGS_DIR" / "@jupyterlab" / f"{plugin}.jupyterlab-settings"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(values))
    folder = home / "notebooks"
    folder.mkdir()
    command = [sys.executable, "-m", "jupyterlab", *OFFLINE_FLAGS]
    command += [f"--ServerApp.root_dir={folder}", "--LabApp.expose_app_in_browser=True"]
    if hasattr(os, "geteuid") and os.geteuid() == 0:
        command.append("--allow-root")
    with (
        running_server(command, home=home, environment=environment) as server,
        sync_playwright() as playwright,
        playwright.chromium.launch(
            executable_path=find_chromium(), args=_CHROMIUM_FLAGS
        ) as browser,
    ):
        yield Lab(browser.new_page(viewport=_WINDOW), server)


class Lab:
    """The JupyterLab page."""

    def __init__(self, page, server):
        self.page = page
        self.folder = Path(server["root_dir"])
        self.problems = []
        self._notebooks = []
        self._numbers = itertools.count()
        page.set_default_timeout(TIMEOUT_SECONDS * 1000)
        expect.set_options(timeout=30_000)
        page.route(lambda url: not url.startswith(server["url"]), self._refuse)
        page.on("pageerror", self._note_error)
        page.goto(f"{server['url']}lab?token={server['token']}")
        self._wait_for_app()

    def open(self, *cells):
        """Open a new notebook with these code cells."""
        content = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(c) for c in cells])
        return self._open(content, "notebook.ipynb")

    def open_file(self, path):
        """Open a copy of a notebook without its stored outputs, so that none can pass a test."""
        content = nbformat.read(path, as_version=4)
        for cell in content.cells:
            if cell.cell_type == "code":
                cell.update(outputs=[], execution_count=None)
        return self._open(content, Path(path).name)

    def command(self, name, **arguments):
        """Start a JupyterLab command, such as "notebook:interrupt-kernel", and don't wait."""
        script = "([name, args]) => { jupyterapp.commands.execute(name, args); }"
        self.page.evaluate(script, [name, arguments])

    def reload(self):
        """Reload the page. Open notebooks come back as they were last saved."""
        for notebook in self._notebooks:
            notebook._panel.evaluate("panel => { panel.context.model.dirty = false; }")
        self.page.reload()
        self._wait_for_app()
        for notebook in self._notebooks:
            notebook._attach()

    def narrow(self):
        """A window of 900 px with the file browser open, until the test ends."""
        self.page.set_viewport_size({"width": 900, "height": 800})
        self.page.evaluate("() => jupyterapp.shell.activateById('filebrowser')")
        expect(self.page.locator("#filebrowser")).to_be_visible()

    def widen(self):
        """Undo `narrow`."""
        self.page.set_viewport_size(_WINDOW)
        self.page.evaluate("() => jupyterapp.shell.collapseLeft()")

    def set_theme(self, theme):
        """Switch to the "light" or the "dark" theme."""
        name = {"light": "JupyterLab Light", "dark": "JupyterLab Dark"}[theme]
        body = self.page.locator("body")
        if body.get_attribute("data-jp-theme-name") != name:
            self.command("apputils:change-theme", theme=name)
            expect(body).to_have_attribute("data-jp-theme-name", name)
            self._wait_for_splash()

    def screenshot(self, name, target=None):
        """Save a picture of a locator, or of the window, and return its path."""
        path = SCREENSHOTS / f"{name}.png"
        (target or self.page).screenshot(path=path)
        return path

    def screenshots(self, name, target=None):
        """Save a picture in each theme and return their paths, the light one first."""
        paths = {}
        for theme in ("dark", "light"):
            self.set_theme(theme)
            paths[theme] = self.screenshot(f"{name}-{theme}", target)
        return paths["light"], paths["dark"]

    def tidy(self):
        """Make the page ready for the next test, and return what went wrong on it."""
        problems = list(self.problems)
        while self._notebooks:
            self._notebooks.pop().close()
        self.set_theme("light")
        self.widen()
        self.problems.clear()
        return problems

    def _open(self, content, name):
        name = f"{next(self._numbers)}_{name}"
        content.metadata.kernelspec = {"name": "python3", "display_name": "Python 3"}
        nbformat.write(content, self.folder / name)
        self._notebooks.append(Notebook(self, name))
        return self._notebooks[-1]

    def _wait_for_app(self):
        self.page.wait_for_function("() => window.jupyterapp !== undefined")
        self.page.evaluate("() => jupyterapp.restored.then(() => jupyterapp.shell.collapseLeft())")
        self._wait_for_splash()

    def _wait_for_splash(self):
        self.page.locator("#jupyterlab-splash").wait_for(state="detached")

    def _refuse(self, route):
        self.problems.append(f"The page asked another origin for {route.request.url}")
        route.abort()

    def _note_error(self, error):
        # Widgets' scripts are loaded from blobs; JupyterLab's own errors are not ours to fix.
        if "blob:" in (error.stack or ""):
            self.problems.append(error.stack)


class Notebook:
    """An open notebook with a running kernel. `root` is its locator."""

    def __init__(self, lab, name):
        self._lab, self.path = lab, lab.folder / name
        self._attach()

    def _attach(self):
        lab = self._lab
        self._panel = lab.page.evaluate_handle(
            """async (path) => {
                const panel = await jupyterapp.commands.execute("docmanager:open", { path });
                await panel.context.ready;
                await panel.sessionContext.ready;
                await panel.sessionContext.session.kernel.info;
                return panel;
            }""",
            self.path.name,
        )
        self._wait_until("panel.sessionContext.session.kernel.status === 'idle'")
        self.root = lab.page.locator(f'[id="{self._panel.evaluate("panel => panel.id")}"]')

    def output(self, index):
        """The locator of a code cell's outputs. Markdown cells are not counted."""
        return self.root.locator(".jp-CodeCell").nth(index).locator(".jp-Cell-outputArea")

    def start_all(self):
        """Start Run All and return at once."""
        self._panel.evaluate(
            """(panel) => {
                panel.finished = false;
                jupyterapp.shell.activateById(panel.id);
                jupyterapp.commands.execute("notebook:run-all-cells")
                    .finally(() => { panel.finished = true; });
            }"""
        )

    def start(self, index):
        """Start one code cell and return at once."""
        self._panel.evaluate(
            """(panel, index) => {
                const { content } = panel;
                const cell = content.widgets.filter((each) => each.model.type === "code")[index];
                panel.finished = false;
                jupyterapp.shell.activateById(panel.id);
                content.deselectAll();
                content.activeCellIndex = content.widgets.indexOf(cell);
                jupyterapp.commands.execute("notebook:run-cell")
                    .finally(() => { panel.finished = true; });
            }""",
            index,
        )

    def run(self, index):
        """Run one code cell and wait for it."""
        self.start(index)
        self.finish()

    def set_source(self, index, source):
        """Replace a code cell's text, as pasting would."""
        self._panel.evaluate(
            """(panel, [index, source]) => {
                const cells = panel.content.widgets.filter((cell) => cell.model.type === "code");
                cells[index].model.sharedModel.setSource(source);
            }""",
            [index, source],
        )

    def clear_outputs(self):
        """Edit > Clear Outputs of All Cells."""
        self._panel.evaluate("() => jupyterapp.commands.execute('notebook:clear-all-cell-outputs')")

    def wait_until_saved(self):
        """Wait until the notebook has no unsaved change."""
        self._wait_until("!panel.context.model.dirty")

    def restart_kernel(self):
        """Restart the kernel, with no dialog."""
        self._panel.evaluate("panel => panel.sessionContext.restartKernel()")

    def finish(self, *, allow_errors=False):
        """Wait for Run All to end. Returns the cells' errors, which must be none unless allowed."""
        self._wait_until("panel.finished")
        outputs = [output for cell in self.content().cells for output in cell.get("outputs", [])]
        errors = [output for output in outputs if output.output_type == "error"]
        assert allow_errors or not errors, "\n".join(errors[0].traceback)
        return errors

    def run_all(self):
        """Run all cells and wait for them."""
        self.start_all()
        self.finish()

    def evaluate(self, expression):
        """The value, through JSON, of an expression in the kernel. Waits for running cells."""
        reply = self._panel.evaluate(
            """async (panel, value) => {
                const request = { code: "", silent: true, user_expressions: { value } };
                const kernel = panel.sessionContext.session.kernel;
                const reply = await kernel.requestExecute(request).done;
                return reply.content.user_expressions.value;
            }""",
            f"__import__('IPython').display.Pretty(__import__('json').dumps({expression}))",
        )
        assert reply["status"] == "ok", f"{reply['ename']}: {reply['evalue']}"
        return json.loads(reply["data"]["text/plain"])

    def content(self):
        """The notebook as it would be saved now."""
        text = self._panel.evaluate("panel => JSON.stringify(panel.model.toJSON())")
        return nbformat.from_dict(json.loads(text))

    def close(self):
        """Shut the kernel down and close the tab."""
        self._panel.evaluate(
            """async (panel) => {
                await panel.sessionContext.shutdown();
                panel.context.model.dirty = false;
                panel.dispose();
            }"""
        )

    def _wait_until(self, condition):
        self._lab.page.wait_for_function(f"panel => {condition}", arg=self._panel, polling=50)
