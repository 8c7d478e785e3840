"""An ensemble gives the mean of its members' probabilities or values, which NumPy works out here."""

import functools
import json
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from helpers import blobs, quiet
from kinds import KINDS
from scipy.special import expit, softmax
from stored_shipping import FOLDS, PETS, STORED, build, linear, pets_ensemble

import fitkit as fk

X, Y = blobs(8)
assert_close = functools.partial(np.testing.assert_allclose, rtol=2e-5, atol=2e-5)


def weights(seed, outputs=3):
    return np.random.default_rng(seed).normal(size=(4, outputs)).astype(np.float32)


def line(seed=0, outputs=3, loss="cross_entropy", apply=linear, **options):
    return fk.compile(fk.Functional(apply, weights(seed, outputs)), loss=loss, **options)


def named(model, x, y, **options):
    """The model once it has learned the names in this data, but nothing else."""
    quiet(model, fk.Dataset(x, y, **options), batch_size=8).fit(1, lr=1e-12)
    return model


def test_the_logits_are_those_of_the_mean_probability_whichever_form_a_member_gives():
    squashed = line(1, loss="sparse_categorical_crossentropy", apply=lambda w, x: jax.nn.softmax(x @ w))
    ensemble = fk.Ensemble([line(0), squashed])
    mean = (softmax(X @ weights(0), -1) + softmax(X @ weights(1), -1)) / 2
    assert_close(softmax(ensemble.predict(X), -1), mean)
    scores = ensemble.evaluate(X, Y)
    assert_close(
        [scores["loss"], scores["accuracy"]], [-np.log(mean[range(8), Y]).mean(), (mean.argmax(1) == Y).mean()]
    )
    assert ensemble.classes == (0, 1, 2)


def test_sigmoids_are_averaged_with_no_loss_of_extreme_logits():
    ensemble = fk.Ensemble([line(seed, 2, "binary_cross_entropy") for seed in (0, 1)])
    assert_close(expit(ensemble.predict(X)), (expit(X @ weights(0, 2)) + expit(X @ weights(1, 2))) / 2)
    twins = fk.Ensemble([line(0, 2, "binary_cross_entropy")] * 2)
    assert_close(twins.predict(100 * X), 100 * X @ weights(0, 2), rtol=1e-4)


def test_tables_of_folds_that_lack_a_class_or_a_category_are_matched_by_name():
    ensemble = pets_ensemble()
    expected = pd.DataFrame(0.0, PETS.index, ["cat", "dog", "fox"])
    for model, rows in zip(ensemble.models, FOLDS, strict=True):
        table = fk.Table(rows, "kind")
        with warnings.catch_warnings(action="ignore"):
            expected[list(table.classes)] += softmax(table.transform(PETS) @ model.module.params, -1) / 3
    predictions = ensemble.get_preds(PETS)
    assert_close(predictions.preds, expected)
    assert list(predictions.decoded) == list(expected.idxmax(axis=1))
    assert list(predictions.index) == list(PETS.index)
    assert (ensemble.classes, ensemble.columns) == (("cat", "dog", "fox"), ("weight", "coat"))


def test_a_category_that_no_member_knows_is_told_once():
    with pytest.warns(fk.FitWarning, match="'bald'") as given:
        pets_ensemble().predict({"weight": 1.0, "coat": "bald"})
    assert len(given) == 1


def test_each_member_standardizes_with_its_own_statistics_and_values_are_in_the_targets_units():
    x, y = X * 50 + 1000, X[:, 0] * 7 + 300
    halves = [slice(4), slice(4, 8)]
    ensemble = fk.Ensemble([line(0, 1, "mse", prepare=fk.Standardize((x[rows], y[rows]))) for rows in halves])
    by_hand = [
        (x - x[rows].mean(0)) / x[rows].std(0) @ weights(0, 1) * y[rows].std() + y[rows].mean() for rows in halves
    ]
    assert_close(ensemble.predict(x), np.mean(by_hand, 0))


def test_an_offset_that_32_bits_cannot_resolve_is_told():
    x = X.astype(float) + np.array([0, 1e9, 0, 0])
    with pytest.warns(fk.FitWarning, match="float32 lacks the precision"):
        fk.Ensemble([line(0, 1, "mse", prepare=fk.Standardize(x))]).predict(x)


@pytest.mark.slow
def test_columns_and_classes_in_another_order_are_matched_by_name():
    frame, labels = pd.DataFrame(X, columns=list("abcd")), np.array(["no", "yes"])[Y % 2]
    first = named(line(0, 1, "binary_cross_entropy"), frame, labels)
    second = named(line(1, 1, "binary_cross_entropy"), frame[list("dcba")], labels, classes=["yes", "no"])
    expected = (expit(X @ weights(0, 1)) + 1 - expit(X[:, ::-1] @ weights(1, 1))) / 2
    assert_close(fk.Ensemble([first, second]).get_preds(frame[list("badc")]).preds, expected)
    with pytest.raises(fk.DataError, match=r"models\[0\] has the columns .'a'.*models\[1\] has .'e'"):
        fk.Ensemble([first, named(line(0, 1, "binary_cross_entropy"), frame.rename(columns={"a": "e"}), labels)])


@pytest.mark.slow
def test_members_of_every_kind_are_averaged_saved_and_exported(tmp_path):
    models = [kind.compile(loss="cross_entropy") for kind in KINDS.values()]
    mean = np.mean([softmax(model.predict(X), -1) for model in models], 0)
    ensemble = fk.Ensemble(models)
    ensemble.save(tmp_path / "all")
    kinds = iter(KINDS.values())
    again = fk.Ensemble.from_file(tmp_path / "all", lambda _: next(kinds).compile(loss="cross_entropy"))
    again.export(tmp_path / "all.jax", X)
    assert_close(fk.load(tmp_path / "all.jax").get_preds(X).preds, mean)


def test_several_outputs_are_each_averaged_as_their_loss_reads_them():
    def both(w, x):
        return {"kind": x @ w, "size": (x @ w)[:, 0]}

    losses = {"kind": "cross_entropy", "size": "mse"}
    outputs = fk.Ensemble([line(seed, loss=losses, apply=both) for seed in (0, 1)]).predict(X)
    assert_close(np.exp(outputs["kind"]), (softmax(X @ weights(0), -1) + softmax(X @ weights(1), -1)) / 2)
    assert_close(outputs["size"], X @ (weights(0) + weights(1))[:, 0] / 2)


@pytest.mark.slow
def test_rows_of_different_lengths_reach_each_member_with_their_mask():
    def pooled(w, x, mask):
        return jnp.where(mask[..., None], x @ w, 0).sum(1) / mask.sum(1, keepdims=True)

    rows = [X[:2], X[2:7]]
    outputs = fk.Ensemble([line(seed, loss="mse", apply=pooled) for seed in (0, 1)]).predict(rows)
    assert_close(outputs, [row.mean(0) @ (weights(0) + weights(1)) / 2 for row in rows])


def test_a_random_member_draws_what_it_would_draw_alone():
    sampler = line(loss="mse", apply=lambda w, x, key: x @ w + jax.random.normal(key, (x.shape[0], 3)))
    options = {"seed": 3, "batch_size": 4}
    assert_close(fk.Ensemble([sampler]).predict(X, **options), sampler.predict(X, **options))


def test_the_ensemble_follows_later_changes_of_a_member():
    ensemble = fk.Ensemble([line(0, loss="mse")])
    ensemble.predict(X)
    ensemble.models[0].module.params = weights(5)
    assert_close(ensemble.predict(X), X @ weights(5))


def pets(**changes):
    return build(fk.Table(PETS.assign(**changes), "kind"))


@pytest.mark.parametrize(
    ("models", "cause"),
    [
        (lambda: [line(), line(loss="mse")], r"models\[0\] gives a logit for each class, but models\[1\] gives values"),
        (lambda: [line(loss="mse"), line(loss=fk.losses.Quantile([0.1, 0.5, 0.9]))], "gives the quantiles"),
        (lambda: [line(), line(outputs=2)], r"models\[0\] returns \(8, 3\), but models\[1\] returns \(8, 2\)"),
        (lambda: [line(loss="mse", apply=lambda w, x: (x @ w).argmax(1))], "whose mean stands for nothing"),
        (lambda: [pets(), line()], r"models\[1\] has no fk.Table"),
        (lambda: [pets(), pets(kind=["cat", "eel"] * 6)], r"has the classes .'cat', 'dog', 'fox'.*'cat', 'eel'"),
        (lambda: [pets(), pets(age=PETS.weight**2)], r"models\[1\] takes the columns .'age'"),
    ],
)
def test_members_that_do_not_fit_together_are_refused_with_the_cause(models, cause):
    with pytest.raises(fk.DataError, match=cause):
        fk.Ensemble(models()).predict(X)


def test_a_saved_ensemble_comes_back_from_its_own_tables(tmp_path):
    ensemble = pets_ensemble()
    ensemble.save(tmp_path / "pets")
    assert [path.name for path in tmp_path.iterdir()] == ["pets"]
    assert np.array_equal(fk.Ensemble.from_file(tmp_path / "pets", build).predict(PETS), ensemble.predict(PETS))
    with pytest.raises(fk.CheckpointError, match=r"Ensemble\.from_file"):
        ensemble.models[0].load(tmp_path / "pets")
    content = bytearray((tmp_path / "pets").read_bytes())
    content[-1] ^= 1
    (tmp_path / "pets").write_bytes(content)
    with pytest.raises(fk.CheckpointError, match="checksum"):
        ensemble.load(tmp_path / "pets")


def test_a_load_changes_all_members_or_none(tmp_path):
    fk.Ensemble([line(0), line(1)]).save(tmp_path / "two")
    first = line(2)
    with pytest.raises(fk.ShapeError, match=r"models\[1\] of"):
        fk.Ensemble([first, line(3, outputs=2)]).load(tmp_path / "two")
    with pytest.raises(ValueError, match="holds 2 models, but this ensemble has 1"):
        fk.Ensemble([first]).load(tmp_path / "two")
    with pytest.raises(ValueError, match="one module"):
        fk.Ensemble([first, first]).load(tmp_path / "two")
    assert np.array_equal(first.module.params, weights(2))
    ensemble = fk.Ensemble([first, line(3)])
    ensemble.load(tmp_path / "two")
    assert np.array_equal([model.module.params for model in ensemble.models], [weights(0), weights(1)])


def test_the_stored_ensembles_open():
    folders = sorted(STORED.glob("ensemble-v1-*"))
    assert folders
    for folder in folders:
        ensemble = fk.Ensemble.from_file(folder / "ensemble.safetensors", build)
        assert_close(ensemble.get_preds(PETS).preds, json.loads((folder / "probabilities.json").read_text()))
