"""How fitkit's objects show in a notebook and at a prompt."""

import re
from xml.etree import ElementTree

import numpy as np
import pytest
from helpers import Net, blobs, quiet

import fitkit as fk

WITH_LABELS = ["dataset", "model", "trainer", "predictions", "report", "evaluation"]
WITHOUT_LABELS = ["result", "history", "empty history", "scores"]


@pytest.fixture(scope="module")
def objects():
    x, y = blobs(3000)
    data = fk.Dataset(x, np.array(["<b>", "$x$", "\x1b[2J&"])[y])
    trainer = quiet(fk.compile(Net(), loss="cross_entropy"), data, data[:50], batch_size=1000)
    result = trainer.fit(100)
    predictions = trainer.get_preds(data)
    return {
        "dataset": data,
        "model": trainer.model,
        "trainer": trainer,
        "predictions": predictions,
        "report": predictions.report(),
        "evaluation": trainer.evaluate_all({"<b>$x$": data}),
        "result": result,
        "history": result.history,
        "empty history": fk.History(),
        "scores": trainer.evaluate(),
    }


def test_objects_show_briefly(objects):
    for name in WITH_LABELS + WITHOUT_LABELS:
        assert len(objects[name]._repr_html_()) < 3000, name
        assert len(repr(objects[name]).splitlines()) <= 15, name


def test_labels_stay_text(objects):
    for name in WITH_LABELS + WITHOUT_LABELS:
        html = objects[name]._repr_html_()
        words = "".join(ElementTree.fromstring(html).itertext())
        assert ("<b>" in words and "$x$" in words) == (name in WITH_LABELS), name
        assert not re.search(r"\$x\$|\x1b", html), name
        assert "\x1b" not in repr(objects[name]), name


def test_a_result_shows_its_lowest_validation_loss(objects):
    result = objects["result"]
    assert f"{min(result.history['val_loss']):.4f}" in repr(result)
