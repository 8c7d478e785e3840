"""A terminal escape in a user's text is spelled out wherever that text is shown."""

import numpy as np
import pandas as pd
import pytest
from flax import nnx
from helpers import quiet
from safetensors.numpy import save_file

import fitkit as fk

ESCAPE = "a\x1b[2Jb"


def named(function):
    function.__name__ = ESCAPE
    return function


def test_no_repr_passes_an_escape_on():
    net = type(ESCAPE, (nnx.Linear,), {})(2, 2, rngs=nnx.Rngs(0))
    metric = fk.metrics.from_rows(named(lambda outputs, y: outputs[:, 0]), higher_is_better=True)
    model = fk.compile(net, loss="cross_entropy", metrics=[metric])
    data = fk.Dataset(pd.DataFrame(np.eye(2), columns=[ESCAPE, "b"]), [ESCAPE, "b"])
    trainer = quiet(model, data, data, label=ESCAPE)
    result = trainer.fit(1)
    predictions = trainer.get_preds(with_x=True)
    evaluation = trainer.evaluate_all({ESCAPE: data})
    shown = [model, model.config, model.summary(data), metric, data, fk.Dataset({ESCAPE: np.ones(2)}), trainer]
    shown += [trainer.state, result, result.summary(), evaluation, evaluation[ESCAPE], predictions]
    shown += [predictions.report(), trainer.permutation_importance(metric=ESCAPE, repeats=1)]
    shown += [fk.Scores({"text": ESCAPE}, ESCAPE), fk.FitResult(fk.History(), ESCAPE)]
    assert [type(value).__name__ for value in shown if "\x1b" in repr(value) + str(value)] == []
    assert repr(fk.Scores({ESCAPE: 1.0})) == r"Scores(a\x1b[2Jb=1)"


def test_an_error_spells_out_an_escape_in_a_file(tmp_path):
    save_file({ESCAPE: np.ones(1)}, tmp_path / "model.safetensors")
    with pytest.raises(fk.ShapeError, match=r"\n  a\\x1b\[2Jb: "):
        fk.compile(nnx.Linear(2, 2, rngs=nnx.Rngs(0)), loss="mse").load(tmp_path)
