"""Notebooks run by a real kernel."""

import json
import re

import pytest
from helpers import ROOT

pytestmark = pytest.mark.slow
NOTEBOOKS = sorted((ROOT / "notebooks").glob("*.ipynb"))


def executed(notebook, folder):
    from nbclient import NotebookClient

    return NotebookClient(notebook, timeout=900, resources={"metadata": {"path": str(folder)}}).execute()


def test_a_thousand_epochs_leave_one_small_output():
    from nbformat import v4

    cells = [
        "from helpers import *; trainer = net_trainer(progress=True, label='<i>$a$')",
        "result = trainer.fit(1000)",
        "print(result.best_epoch, f'{min(result.history[\"val_loss\"]):.4f}')",
        "scores = trainer.evaluate_all({'first': blobs(), 'second': blobs(9)})",
        "result = trainer.fit(5, callbacks=[hook(on_epoch_end=lambda run, scores: run.stop('<enough>'))])",
    ]
    notebook = executed(v4.new_notebook(cells=[*map(v4.new_code_cell, cells)]), ROOT / "tests")
    (fit,), (printed,), (evaluation,), (stopped,) = (cell.outputs for cell in notebook.cells[1:])
    best, loss = printed.text.split()
    assert len(json.dumps(fit)) < 15_000
    assert re.search(rf"<b>{best}</b>.*<b>{loss}</b>", fit.data["text/html"])
    assert "<i>" not in fit.data["text/html"]
    assert fit.data["text/plain"].splitlines()[-1].split()[0] == "1000"
    assert [line.split()[0] for line in evaluation.data["text/plain"].splitlines()[2:]] == ["first", "second"]
    assert "&lt;enough&gt;" in stopped.data["text/html"]


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.name)
def test_the_notebooks_are_stored_small(path):
    assert path.stat().st_size < 400_000


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.name)
def test_the_notebooks_hold_no_machine_paths(path):
    text_without_images = re.sub(r"[\w+/=]{200,}", "", path.read_text())
    assert not re.search(r"site-packages|/(tmp|home|root|work|Users)/[\w.-]+/", text_without_images)


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.name)
def test_the_notebooks_run(path, tmp_path):
    import nbformat

    shorter = path.read_text().replace("fit_one_cycle(4,", "fit_one_cycle(1,")
    outputs = [
        output for cell in executed(nbformat.reads(shorter, 4), tmp_path).cells for output in cell.get("outputs", ())
    ]
    assert [output.text for output in outputs if output.get("name") == "stderr"] == []
    assert any("image/png" in output.get("data", {}) for output in outputs)
