import functools

import jax.numpy as jnp
import numpy as np
import pandas as pd
import polars as pl
import pytest
from fold_helpers import DATA, X, Y, compiled, fitted, linear, train_linear
from helpers import Tagger
from PIL import Image
from sklearn.metrics import log_loss

import fitkit as fk

NAMES = np.array(["ant", "bee", "cat"])
FRAME = pd.DataFrame(X, columns=list("abcd"), index=np.arange(48)[::-1] + 100).assign(kind=NAMES[Y])


@functools.cache
def plain_folds():
    return fk.cross_validate(train_linear, DATA, 3, stratify=True, workers=3)


def train_on_table(train, valid, fold, target="kind", loss="cross_entropy"):
    table = fk.Table(train, target)
    return fitted(compiled(linear(fold, table.width, table.outputs), loss, prepare=table), train, valid)


def test_folds_side_by_side_give_the_bits_of_a_hand_written_loop():
    folds = plain_folds()
    for fold, (train, valid) in enumerate(folds.splits):
        trainer = train_linear(DATA[train], DATA[valid], fold)
        assert folds.predictions.outputs[valid].tobytes() == trainer.get_preds().outputs.tobytes()
        assert folds.scores["loss"][fold] == trainer.evaluate()["loss"]


def test_the_predictions_are_in_the_datas_order_and_agree_with_the_scores():
    predictions = plain_folds().predictions
    assert predictions.targets.tolist() == Y.tolist()
    assert predictions.indices.tolist() == predictions.index.tolist() == list(range(48))
    assert np.array_equal(predictions.x, X)
    assert plain_folds().summary()["loss"]["mean"] == pytest.approx(log_loss(Y, predictions.preds), rel=1e-5)


def test_the_summary_has_the_sample_deviation_and_both_tables_show_it():
    folds = plain_folds()
    deviation = pd.Series(folds.scores["loss"]).std()
    assert folds.summary()["loss"]["std"] == pytest.approx(deviation)
    for shown in (folds, folds.summary()):
        assert f"{deviation:.4f}" in repr(shown)
        assert f"{deviation:.4f}" in shown._repr_html_()
    with pytest.raises(KeyError, match="There are 'accuracy'"):
        folds.scores["acuracy"]


def test_the_ensemble_averages_the_folds_probabilities():
    folds = plain_folds()
    each = [trainer.get_preds(DATA).preds for trainer in folds.trainers]
    assert np.allclose(folds.ensemble.get_preds(DATA).preds, np.mean(each, 0), atol=1e-6)


def test_a_frame_is_stratified_by_its_tables_target_and_keeps_its_index():
    folds = fk.cross_validate(train_on_table, FRAME, 3, stratify=True)
    counts = np.array([np.bincount(Y[valid]) for _, valid in folds.splits])
    assert np.ptp(counts, axis=0).max() <= 1
    assert folds.predictions.index.equals(FRAME.index)
    assert folds.predictions.targets.tolist() == FRAME["kind"].tolist()


def test_stratifying_a_frame_without_a_table_asks_for_the_column():
    def train(train, valid, fold):
        return fitted(compiled(linear()), (train[list("abcd")], train["kind"]))

    with pytest.raises(fk.DataError, match='stratify="label"'):
        fk.cross_validate(train, FRAME, stratify=True)


@pytest.mark.parametrize("labels", [NAMES, np.arange(3)])
def test_a_table_knows_a_class_that_its_fold_lacks(labels):
    kinds = labels[np.where(np.arange(48) == 7, 1, 2 * (Y > 0))]
    frame = pl.DataFrame({**dict(zip("abcd", X.T, strict=True)), "kind": kinds})
    folds = fk.cross_validate(train_on_table, frame, 3)
    assert folds.predictions.classes == folds.ensemble.classes == tuple(labels.tolist())
    assert folds.predictions.confusion_matrix().sum(1)[1] == 1


def test_a_table_does_not_get_back_a_class_that_the_function_has_merged():
    def train(train, valid, fold):
        raise LookupError(fk.Table(train.replace({"kind": {"cat": "bee"}}), "kind").classes)

    with pytest.raises(LookupError) as raised:
        fk.cross_validate(train, FRAME, 8, workers=1)
    assert raised.value.args == (("ant", "bee"),)


def test_a_dataset_keeps_a_class_that_a_fold_lacks():
    kinds = NAMES[np.where(np.arange(48) == 7, 0, 1 + (Y > 0))]
    predictions = fk.cross_validate(train_linear, (X, kinds), 3).predictions
    assert predictions.classes == ("ant", "bee", "cat")
    assert predictions.targets.tolist() == kinds.tolist()


def test_folds_that_order_their_classes_differently_are_joined_by_name():
    def train(train, valid, fold):
        classes = np.roll(NAMES, fold).tolist()
        return train_linear(*(fk.Dataset(rows.x, rows.y, classes=classes) for rows in (train, valid)), fold)

    folds = fk.cross_validate(train, (X, NAMES[Y]), 3)
    assert log_loss(NAMES[Y], folds.predictions.preds) == pytest.approx(folds.scores["loss"].mean(), rel=1e-5)


def test_folds_with_other_target_scales_share_programs_and_predict_in_the_targets_units(compiles):
    frame = FRAME.drop(columns="kind").assign(price=1000 + 100 * X[:, 0] + np.random.default_rng(0).normal(0, 30, 48))
    train = functools.partial(train_on_table, target="price", loss="mse")
    train(frame[:32], frame[32:], 0).get_preds()
    compiles.clear()
    folds = fk.cross_validate(train, frame, 3)
    assert not compiles
    errors = folds.predictions.decoded - frame["price"].to_numpy()
    assert folds.scores["loss"] == pytest.approx([np.mean(errors[valid] ** 2) for _, valid in folds.splits], rel=1e-4)
    for trainer, (_, valid) in zip(folds.trainers, folds.splits, strict=True):
        assert np.allclose(trainer.model.predict(frame.iloc[valid])[:, 0], folds.predictions.decoded[valid])


def test_rows_that_the_function_has_changed_are_scored_as_it_changed_them():
    def train(train, valid, fold):
        return train_linear((-train.x, train.y), (-valid.x, valid.y), fold)

    folds = fk.cross_validate(train, DATA, 3)
    assert folds.scores["loss"].tolist() == [trainer.history["val_loss"][-1] for trainer in folds.trainers]


def test_rows_of_which_the_function_has_changed_only_some_are_scored_as_it_changed_them():
    def train(train, valid, fold):
        return train_linear(*((np.minimum(rows.x, np.quantile(X, 0.9)), rows.y) for rows in (train, valid)), fold)

    folds = fk.cross_validate(train, DATA, 3)
    assert folds.scores["loss"].tolist() == [trainer.history["val_loss"][-1] for trainer in folds.trainers]


def test_rows_that_the_function_has_changed_and_sorted_are_put_back_by_their_index():
    def train(train, valid, fold):
        return train_on_table(*(rows.assign(a=-rows["a"]).sort_values("b") for rows in (train, valid)), fold)

    frame = FRAME.copy()
    folds = fk.cross_validate(train, frame, 3)
    frame.index = frame.index[::-1]  # An edit afterwards must not reach the predictions.
    assert folds.predictions.to_pandas(index=True)["target"].to_dict() == FRAME["kind"].to_dict()


def test_changed_and_sorted_rows_with_no_index_are_told():
    def train(train, valid, fold):
        return train_on_table(*(rows.with_columns(-pl.col("a")).sort("b") for rows in (train, valid)), fold)

    with pytest.warns(fk.FitWarning, match="targets in another order"):
        fk.cross_validate(train, pl.from_pandas(FRAME), 3)


def test_changed_training_rows_with_no_validation_set_are_told():
    with pytest.warns(fk.FitWarning, match="change `valid` in the same way"):
        fk.cross_validate(lambda train, valid, fold: train_linear((-train.x, train.y), None, fold), DATA, 3)


def test_a_fold_is_scored_on_its_own_rows_and_not_on_an_inner_split_of_the_same_size():
    folds = fk.cross_validate(lambda train, valid, fold: train_linear(*train.split(0.5), fold), DATA, 3)
    assert folds.scores["loss"][0] == folds.trainers[0].evaluate(DATA[folds.splits[0][1]])["loss"]
    assert folds.predictions.targets.tolist() == Y.tolist()


def test_the_predictions_of_a_series_begin_after_its_first_stretch():
    windows = fk.Dataset.from_series(np.sin(np.arange(28.0)), window=4)

    def train(train, valid, fold):
        model = fk.Functional(lambda w, x: (x[..., 0] @ w)[..., None], jnp.zeros((4, 1)))
        return fitted(compiled(model, "mse"), train, valid)

    predictions = fk.cross_validate(train, windows, 2).predictions
    assert predictions.index.tolist() == list(range(8, 24))
    assert np.array_equal(predictions.targets, windows.y[8:])
    assert predictions.plot_forecast().get_title() == "window 23"


def test_a_source_is_read_by_its_rows_numbers():
    source = fk.Dataset.from_source(list(zip(X, Y, strict=True)))
    folds = fk.cross_validate(train_linear, source, 3, stratify=True)
    assert np.allclose(folds.predictions.outputs, plain_folds().predictions.outputs, atol=1e-6)


@pytest.mark.slow
def test_ragged_rows_come_back_with_their_own_lengths():
    generator = np.random.default_rng(0)
    x = [generator.normal(size=(length, 2)) for length in generator.integers(2, 6, 16)]
    y = [(row[:, 0] > 0).astype(int) for row in x]
    folds = fk.cross_validate(lambda train, valid, fold: fitted(compiled(Tagger()), train, valid), (x, y), 2)
    assert folds.predictions.targets.tolist() == [row.tolist() for row in y]
    assert folds.predictions.confusion_matrix().sum() == sum(map(len, y))


@pytest.mark.slow
def test_the_predictions_of_an_image_folder_have_its_paths(tmp_path):
    for number in range(16):
        (folder := tmp_path / NAMES[number % 2]).mkdir(exist_ok=True)
        Image.fromarray(np.full((2, 2), 15 * number, np.uint8)).save(folder / f"{number}.png")
    images = fk.Dataset.from_folder(tmp_path, mode="L")

    def train(train, valid, fold):
        return fitted(compiled(fk.Functional(lambda w, x: x.reshape(-1, 4) @ w, jnp.zeros((4, 2)))), train, valid)

    predictions = fk.cross_validate(train, images, 2, stratify=True).predictions
    assert predictions.index.tolist() == images.index.tolist()
    assert predictions.plot_top_losses(2).size == 2


@pytest.mark.parametrize(
    ("train", "error", "message"),
    [
        (lambda train, valid: None, TypeError, r"function \(train, valid, fold\)"),
        (lambda train, valid, fold: None, TypeError, "returned None for fold 0"),
        (lambda train, valid, fold: compiled(linear()), TypeError, "returned a CompiledModel"),
        (lambda train, valid, fold: fk.Trainer(compiled(linear()), train), ValueError, "has not been fitted"),
    ],
)
def test_a_function_that_gives_no_fitted_trainer_is_refused(train, error, message):
    with pytest.raises(error, match=message):
        fk.cross_validate(train, DATA, 3, workers=1)
