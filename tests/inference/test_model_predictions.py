"""What `predict`, `get_preds` and `evaluate` return for data of each kind."""

import math

import numpy as np
import pandas as pd
import pytest
from flax import nnx
from helpers import Identity, Net, blobs, quiet, zeros

import fitkit as fk

LN3 = math.log(3)


def test_predictions_keep_every_row_in_order():
    x = np.array([10.0, 20, 30, 40, 50])
    trainer = quiet(fk.compile(Identity(), loss="mse"), (x, x + 2), batch_size=2, drop_last=True)
    predictions = trainer.get_preds(trainer.train_data, with_x=True)
    assert predictions.outputs.tolist() == predictions.preds.tolist() == predictions.x.tolist() == x.tolist()
    assert predictions.losses.tolist() == [4] * 5
    assert predictions.targets.tolist() == (x + 2).tolist()


def test_get_preds_without_data_needs_a_validation_set():
    trainer = quiet(fk.compile(Identity(), loss="mse"), zeros(5))
    with pytest.raises(fk.DataError, match="no validation set"):
        trainer.get_preds()


def test_preds_are_probabilities():
    many = fk.compile(Identity(), loss="cross_entropy").get_preds([[0, LN3]])
    np.testing.assert_allclose(many.preds, [[0.25, 0.75]], rtol=1e-6)
    assert (many.decoded.tolist(), many.targets, many.losses, many.x) == ([1], None, None, None)
    one = fk.compile(Identity(), loss="binary_cross_entropy").get_preds(([[LN3], [-200]], [1, 0]))
    np.testing.assert_allclose(one.preds, [[0.75], [0]], atol=1e-6)
    assert one.decoded.tolist() == [1, 0]


def test_text_labels_have_one_vocabulary():
    model = fk.compile(Identity(), loss="cross_entropy")
    trainer = quiet(model, (np.zeros((3, 2)), ["dog", "cat", "dog"]), ([[0.2, 0.8]], ["dog"]))
    assert trainer.fit(1).history["val_accuracy"] == [1]
    assert model.get_preds([[0.2, 0.8], [1, 0]]).decoded.tolist() == ["dog", "cat"]
    with pytest.raises(fk.DataError, match="'cow' at row 0"):
        model.evaluate(([[0.2, 0.8]], ["cow"]))


def test_a_scalar_loss_still_gives_a_loss_per_row():
    model = fk.compile(Identity(), loss=lambda o, t: ((o - t) ** 2).mean())
    predictions = model.get_preds(([[1.0], [2], [3]], [0, 0, 0]))
    assert (predictions.losses.tolist(), predictions.decoded.shape) == ([1, 4, 9], (3,))


@pytest.mark.parametrize(("rows", "batch_size"), [(1, None), (13, None), (13, 4), (300, None)])
def test_predict_is_the_module_in_evaluation_mode(rows, batch_size):
    net, (x, _) = Net(dropout=0.5), blobs(rows)
    outputs = fk.compile(net, loss="cross_entropy").predict(x, batch_size=batch_size)
    net.eval()
    assert type(outputs) is np.ndarray
    np.testing.assert_allclose(outputs, net(x), atol=1e-5)


@pytest.mark.parametrize(
    "convert", [np.asfortranarray, lambda x: x.astype(">f8"), lambda x: x.astype(np.uint8), np.ndarray.tolist]
)
def test_any_layout_or_type_gives_the_same_scores(convert):
    x, y = np.arange(12.0).reshape(3, 4), np.zeros((3, 1))
    model = fk.compile(nnx.Linear(4, 1, rngs=nnx.Rngs(0)), loss="mse")
    assert model.evaluate((convert(x), y))["loss"] == pytest.approx(np.mean((x @ model.module.kernel[...]) ** 2))


def test_named_columns_are_matched_by_name():
    net = nnx.Linear(2, 1, kernel_init=lambda *_: np.float32([[1], [10]]), rngs=nnx.Rngs(0))
    model, frame = fk.compile(net, loss="mse"), pd.DataFrame({"a": [0.0, 1], "b": [1.0, 0]})
    quiet(model, (frame, [10, 1])).fit(1)
    assert model.predict(pd.DataFrame({"b": [2], "a": [1]}))[0, 0] == pytest.approx(21, rel=1e-3)
    with pytest.raises(fk.DataError, match=r"\['b'\]"):
        model.predict(frame[["a"]])
    with pytest.raises(fk.DataError, match="different indexes"):
        fk.Dataset(frame, frame["a"][::-1])
