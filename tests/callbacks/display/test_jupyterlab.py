"""The live display in JupyterLab, in headless Chromium. Screenshots go to the test's temporary folder."""

import json
import os
import shutil
import subprocess
import sys
import time

import pytest
from helpers import ROOT

pytestmark = pytest.mark.slow
CELLS = [
    "from helpers import *\n"
    "trainer = fk.Trainer(fk.compile(Net(0.1), loss='cross_entropy'), blobs(40_000), blobs(500, seed=1))",
    "result = trainer.fit(100_000)",
    "before = trainer.state.step\nresult = trainer.fit(2)\n"
    "print('trained on:', trainer.state.step > before, trainer.evaluate()['accuracy'] > 0.8)",
    "fk.Predictions(np.eye(2), targets=['$x$', '<u>y</u>']).report()",
]


@pytest.fixture
def page(tmp_path):
    import nbformat
    from playwright.sync_api import sync_playwright

    nbformat.write(
        nbformat.v4.new_notebook(
            cells=[*map(nbformat.v4.new_code_cell, CELLS)],
            metadata={"kernelspec": {"name": "python3", "display_name": "Python"}},
        ),
        tmp_path / "live.ipynb",
    )
    private = {f"JUPYTER_{name}_DIR": str(tmp_path / f".{name}") for name in ("CONFIG", "DATA", "RUNTIME")}
    options = [
        "--ip=127.0.0.1",
        "--no-browser",
        "--allow-root",
        "--expose-app-in-browser",
        "--LabApp.news_url=None",
        "--LabApp.extension_manager=readonly",
        "--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate",
    ]
    environment = {**os.environ, **private, "PYTHONPATH": str(ROOT / "tests")}
    server = subprocess.Popen([sys.executable, "-m", "jupyterlab", *options], cwd=tmp_path, env=environment)
    try:
        while not list((tmp_path / ".RUNTIME").glob("jpserver-*.html")):
            assert server.poll() is None
            time.sleep(0.2)
        about = json.loads(next((tmp_path / ".RUNTIME").glob("jpserver-*.json")).read_text())
        with sync_playwright() as playwright:
            browser = playwright.chromium.launch(
                executable_path=shutil.which(os.environ.get("CHROMIUM", "chromium")), args=["--disable-quic"]
            )
            page = browser.new_page(viewport={"width": 1400, "height": 1100})
            page.set_default_timeout(60_000)
            page.goto(f"{about['url']}lab/tree/live.ipynb?token={about['token']}")
            yield page
            browser.close()
    finally:
        server.terminate()
        server.wait()


def test_it_updates_in_place_and_survives_the_interrupt_button(page, tmp_path):
    def command(name, **arguments):
        page.evaluate("([name, given]) => { window.jupyterapp.commands.execute(name, given) }", [name, arguments])

    def output(number):
        return page.locator(".jp-CodeCell").nth(number).locator(".jp-OutputArea-child")

    page.get_by_text("| Idle").wait_for()
    command("notebook:run-all-cells")
    output(1).locator("svg").wait_for()
    output(1).get_by_text("…").first.wait_for()
    first = output(1).inner_text()
    page.screenshot(path=tmp_path / "light.png")
    command("apputils:change-theme", theme="JupyterLab Dark")
    page.locator("body[data-jp-theme-light=false]").wait_for(state="attached")
    page.locator("#jupyterlab-splash").wait_for(state="detached")
    output(1).filter(has_not_text=first.split("/")[0] + "/").wait_for()
    page.screenshot(path=tmp_path / "dark.png")
    assert output(1).count() == 1
    assert "left" in output(1).inner_text()

    page.locator('[data-command="notebook:interrupt-kernel"]').first.click()
    output(1).get_by_text("the model can go on training").wait_for()
    output(1).get_by_text("KeyboardInterrupt").first.wait_for()
    page.screenshot(path=tmp_path / "interrupted.png")
    page.locator(".jp-CodeCell").nth(2).locator(".jp-InputPrompt").click()
    command("notebook:run-all-below")
    output(2).get_by_text("trained on: True True").wait_for()
    output(3).get_by_text("<u>y</u>").wait_for()
    page.wait_for_timeout(1500)  # Typesetting would have begun by now.
    page.screenshot(path=tmp_path / "after.png")
    assert "$x$" in output(3).inner_text()
    assert output(3).locator("mjx-container, u").count() == 0
