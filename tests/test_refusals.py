"""Mistakes are refused before step 1, with the cause and the fix, and the module is untouched."""

import numpy as np
import pytest
from flax import nnx
from helpers import Identity, Net, blobs, net_trainer, quiet, same_bits, weights_of

import fitkit as fk

RNGS = nnx.Rngs(0)


def refused(net, loss, train, valid=None, kind=fk.DataError):
    before = weights_of(net)
    trainer = quiet(fk.compile(net, loss=loss), train, valid)
    with pytest.raises(kind) as caught:
        trainer.fit(1)
    assert same_bits(before, weights_of(net))
    assert trainer.state.step == 0
    return str(caught.value)


@pytest.mark.parametrize(
    ("layer", "shape", "parts"),
    [
        (nnx.Linear(4, 3, rngs=RNGS), (9, 5), ["(9, 5)", "layers.0 (Linear)", "last axis of 4"]),
        (nnx.Linear(1, 3, rngs=RNGS), (9,), ["x[..., None]"]),
        (nnx.Linear(16, 3, rngs=RNGS), (9, 4, 4), ["x.reshape(len(x), -1)"]),
        (nnx.Conv(1, 3, (3, 3), rngs=RNGS), (9, 8, 8), ["(9, 8, 8)", "Conv", "x[..., None]"]),
        (nnx.Conv(1, 3, 3, rngs=RNGS), (9, 8), ["x[..., None]"]),
        (nnx.Conv(3, 3, (3, 3), rngs=RNGS), (9, 3, 8, 8), ["np.moveaxis(x, 1, -1)", "height, width, 3"]),
        (nnx.Conv(3, 3, 3, rngs=RNGS), (9, 3, 20), ["np.moveaxis"]),
        (nnx.Conv(4, 3, 3, rngs=RNGS), (9, 4), ["x[..., None]"]),
        (nnx.RNN(nnx.GRUCell(1, 4, rngs=RNGS)), (9, 4), ["layers.0 (RNN)", "x[..., None]"]),
        (nnx.RNN(nnx.GRUCell(3, 4, rngs=RNGS)), (9, 3, 7), ["layers.0 (RNN)", "np.moveaxis"]),
        (nnx.BatchNorm(4, rngs=RNGS), (9, 5), ["BatchNorm", "last axis of 4"]),
        (nnx.Embed(4, 3, rngs=RNGS), (9,), ["Embed", "integer ids"]),
    ],
)
def test_inputs_that_do_not_fit_name_the_layer_and_a_fix(layer, shape, parts):
    message = refused(nnx.Sequential(layer), "mse", (np.zeros(shape), np.zeros((9, 3))), kind=fk.ShapeError)
    assert all(part in message for part in parts), message


def test_ids_must_be_in_the_embedding():
    net, y = nnx.Embed(4, 2, rngs=RNGS), [0, 1, 0]
    assert "id 4 at row 2" in refused(net, "cross_entropy", ([0, 1, 3], y), ([0, 1, 4], y))
    with pytest.warns(fk.FitWarning, match="reads as id 3"):
        fk.compile(net, loss="mse").predict([0, -1])


def test_validation_data_is_checked_too():
    x, y = blobs(9)
    assert "validation inputs" in refused(Net(), "cross_entropy", (x, y), (x[:, :3], y))
    assert "(9, 3) but the validation targets are (9, 2)" in refused(Net(), "mse", (x, x[:, :3]), (x, x[:, :2]))
    assert "validation targets have the label 3" in refused(Net(), "cross_entropy", (x, y), (x, y + 1))


@pytest.mark.parametrize(
    ("loss", "outputs", "y", "parts"),
    [
        ("cross_entropy", 3, [1, 2, 3], ["label 3", "0 to 2", "1-based"]),
        ("cross_entropy", 2, [0, -1, 0], ["label -1 at row 1"]),
        ("cross_entropy", 2, [0.0, 1.5, 0], ["1.5", "whole"]),
        ("cross_entropy", 2, [[1, 1], [0, 1], [0, 1]], ["sum to 1", "binary_cross_entropy"]),
        ("cross_entropy", 1, [0, 1, 0], ["binary_cross_entropy"]),
        ("cross_entropy", 3, np.eye(3)[:, :2], ["(3, 3)", "(3, 2)"]),
        ("cross_entropy", 2, ["a", "b", "c"], ["3 classes"]),
        ("binary_cross_entropy", 1, [-1, 1, 1], ["-1 at row 0", "0 to 1"]),
        ("mse", 3, [0, 1, 2], ["(3, 3)", "(3,)", "cross_entropy"]),
        ("mse", 1, ["a", "b", "c"], ["text"]),
        ("mse", 1, None, ["no training targets"]),
    ],
)
def test_impossible_targets(loss, outputs, y, parts):
    message = refused(Identity(), loss, fk.Dataset(np.zeros((3, outputs)), y))
    assert all(part in message for part in parts), message


def test_a_model_that_loses_the_rows_is_refused():
    net = nnx.Sequential(Identity(), lambda x: x.mean(0))
    assert "each of the 9 rows" in refused(net, "mse", (np.zeros((9, 2)), np.zeros(9)))


def test_a_bug_in_the_model_is_not_blamed_on_the_data():
    net = nnx.Sequential(Identity(), lambda x: x.no_such_method())
    assert "no_such_method" in refused(net, "mse", (np.zeros(9), np.zeros(9)), kind=AttributeError)


def test_a_generator_is_refused_with_the_fix():
    with pytest.raises(fk.DataError, match=r"only once.*fk\.Dataset"):
        quiet(fk.compile(Net(), loss="mse"), (batch for batch in [blobs()]))


@pytest.mark.parametrize("bad", [0, -1, 2.5, True, "3", None, np.nan])
def test_counts_that_make_no_sense(bad):
    trainer = net_trainer()
    for name, attempt in [
        ("batch_size", lambda: net_trainer(batch_size=bad)),
        ("batch_size", lambda: setattr(trainer, "batch_size", bad)),
        ("epochs", lambda: trainer.fit(bad)),
        ("epochs", lambda: trainer.fit_one_cycle(bad)),
        ("patience", lambda: trainer.fit_with_early_stopping(3, bad)),
    ]:
        with pytest.raises(ValueError, match=name):
            attempt()


@pytest.mark.parametrize("bad", [0, -1e-3, np.nan, np.inf, 1e-60, "0.1", True])
def test_rates_that_make_no_sense(bad):
    trainer = net_trainer()
    for attempt in (
        lambda: fk.compile(Net(), loss="mse", lr=bad),
        lambda: trainer.fit(1, lr=bad),
        lambda: trainer.fit_one_cycle(1, bad),
    ):
        with pytest.raises(ValueError, match="lr is"):
            attempt()


@pytest.mark.parametrize(
    ("options", "nearest"),
    [
        ({"loss": "crossentropy"}, "cross_entropy"),
        ({"optimizer": "AdamW"}, "adamw"),
        ({"metrics": ["acuracy"]}, "accuracy"),
    ],
)
def test_unknown_names_list_the_nearest_first(options, nearest):
    with pytest.raises(ValueError, match=f"nearest first: '{nearest}'"):
        fk.compile(Net(), **{"loss": "cross_entropy", **options})


def test_other_settings_that_cannot_work():
    with pytest.raises(fk.DataError, match="leaves no step"):
        net_trainer(batch_size=64, drop_last=True)
    with pytest.raises(ValueError, match="is taken"):
        net_trainer().add_metric("accuracy")
    with pytest.raises(ValueError, match="regression"):
        fk.compile(Net(), loss="mse", metrics=["accuracy"])
    with pytest.raises(TypeError, match="the class Net"):
        fk.compile(Net, loss="mse")
    with pytest.raises(TypeError, match=r"fk\.compile"):
        fk.Trainer(Net(), blobs())
    assert "all 0" in refused(Net(), "cross_entropy", fk.Dataset(*blobs(3), weights=[0, 0, 0]))
