import functools

import pytest
from fold_helpers import DATA, train_linear
from helpers import ROOT
from terminals import Terminal

import fitkit as fk


@pytest.mark.parametrize("progress", [True, "dashboard"])
def test_the_folds_print_a_line_each_and_their_trainers_print_nothing(capsys, progress):
    folds = fk.cross_validate(functools.partial(train_linear, progress=progress), DATA, 3, workers=3)
    lines = capsys.readouterr().out.splitlines()
    assert [line.split("  accuracy")[0] for line in sorted(lines[:3])] == [
        f"fold {fold}  loss {loss:.4f}" for fold, loss in enumerate(folds.scores["loss"])
    ]
    assert lines[3].startswith("3/3 folds done")
    assert lines[4:] == repr(folds.summary()).splitlines()


def test_quiet_trainers_give_no_display(capsys):
    fk.cross_validate(train_linear, DATA, 3)
    assert capsys.readouterr() == ("", "")


def test_a_trainer_has_its_own_display_again_afterwards(capsys):
    folds = fk.cross_validate(functools.partial(train_linear, progress=True), DATA, 3, workers=1)
    capsys.readouterr()
    folds.trainers[0].fit(1)
    assert capsys.readouterr().out.startswith("epoch 3/3")


@pytest.mark.slow
def test_a_terminal_has_one_bar_which_ctrl_c_takes_away():
    script = """
        import fitkit as fk
        from fold_helpers import DATA, train_linear
        fk.cross_validate(lambda *fold: train_linear(*fold, epochs=10**5, progress=True), DATA, 3, workers=2)
    """
    with Terminal(script, size=(60, 120)) as terminal:
        terminal.until("fold 1: epoch")
        assert terminal.text.count("%|") == 1
        terminal.press("\x03")
        terminal.until("exit code")
        assert "stopped with 0/3 folds done" in terminal.text
        assert terminal.text.count("Traceback") == 1


@pytest.mark.slow
def test_a_notebook_gets_one_output_with_a_row_for_each_fold():
    from nbclient import NotebookClient
    from nbformat import v4

    cell = v4.new_code_cell(
        "from fold_helpers import *\n"
        "folds = fk.cross_validate(lambda *fold: train_linear(*fold, progress=True), DATA, 3, workers=3)"
    )
    resources = {"metadata": {"path": str(ROOT / "tests")}}
    NotebookClient(v4.new_notebook(cells=[cell]), timeout=300, resources=resources).execute()
    (output,) = cell.outputs
    lines = output.data["text/plain"].splitlines()
    assert [line.split()[0] for line in lines] == ["3/3", "fold", "0", "1", "2", "mean", "std"]
    assert "3/3 folds done" in output.data["text/html"]
