"""Every metric against scikit-learn or SciPy in float64, on the whole set."""

from functools import partial

import numpy as np
import pytest
from helpers import Identity, quiet
from scipy import special, stats
from sklearn import metrics as sk

import fitkit as fk
from fitkit.metrics.error_rates import edit_distance

CASES = [(1, False), (7, True), (64, False), (1000, True)]
AVERAGED = {
    "precision": sk.precision_score,
    "recall": sk.recall_score,
    "f1": sk.f1_score,
    "f2": partial(sk.fbeta_score, beta=2),
    "dice": sk.f1_score,
    "iou": sk.jaccard_score,
}


def scores(loss, outputs, y, metrics, weights=None, batch_size=4):
    model = fk.compile(Identity(), loss=loss, metrics=list(metrics))
    return model.evaluate(fk.Dataset(outputs, y, weights=weights), batch_size=batch_size)


def check(loss, outputs, y, references, batch_size, weighted, rel=1e-5):
    weights = np.random.default_rng(1).integers(0, 40, len(y)) / 7 if weighted else None
    found = scores(loss, outputs, y, references, weights, batch_size)
    for name, reference in references.items():
        assert found[name] == pytest.approx(reference(sample_weight=weights), rel=rel, abs=0), name


def averaged(y, predicted, default):
    forms = {"": default, "_micro": "micro", "_macro": "macro", "_weighted": "weighted"}
    return {
        name + suffix: partial(function, y, predicted, average=average, zero_division=0)
        for name, function in AVERAGED.items()
        for suffix, average in forms.items()
    }


def of_labels(y, predicted, **functions):
    functions = {"accuracy": sk.accuracy_score, "hamming": sk.hamming_loss, **functions}
    return {name: partial(function, y, predicted) for name, function in functions.items()}


SINGLE_LABEL = {"balanced_accuracy": sk.balanced_accuracy_score, "matthews": sk.matthews_corrcoef}


@pytest.mark.parametrize(("batch_size", "weighted"), CASES)
def test_multiclass(batch_size, weighted):
    generator = np.random.default_rng(batch_size)
    y = generator.integers(0, 4, 150)
    logits = (generator.normal(size=(150, 4)) + np.eye(4)[y] - [0, 0, 0, 9]).round(1).astype(np.float32)
    preds, predicted = special.softmax(logits.astype(float), 1), logits.argmax(1)
    references = {
        **averaged(y, predicted, "macro"),
        **of_labels(y, predicted, **SINGLE_LABEL),
        "top_2": partial(sk.top_k_accuracy_score, y, logits, k=2),
        "auroc": partial(sk.roc_auc_score, y, preds, multi_class="ovr"),
        "average_precision": partial(sk.average_precision_score, np.eye(4)[y], preds),
        "perplexity": lambda **weights: np.exp(sk.log_loss(y, preds, **weights)),
    }
    check("cross_entropy", logits, y, references, batch_size, weighted, rel=1e-4)


@pytest.mark.parametrize(
    ("form", "batch_size", "weighted"), [("one", 7, True), ("flat", 64, False), ("two", 16, True), ("labels", 16, True)]
)
def test_binary_and_multi_label(form, batch_size, weighted):
    generator = np.random.default_rng(batch_size)
    y = generator.integers(0, 2, (150, 3) if form == "labels" else 150)
    logits = (generator.normal(size=y.shape) + y - 0.5).round(1).astype(np.float32)
    references = {
        **averaged(y, logits > 0, "macro" if form == "labels" else "binary"),
        **of_labels(y, logits > 0, **({} if form == "labels" else SINGLE_LABEL)),
        "auroc": partial(sk.roc_auc_score, y, logits),
        "average_precision": partial(sk.average_precision_score, y, logits),
    }
    outputs = {"one": logits[:, None], "two": np.stack([0 * logits, logits], -1)}.get(form, logits)
    check("cross_entropy" if form == "two" else "binary_cross_entropy", outputs, y, references, batch_size, weighted)


def of_values(y, outputs):
    def pearson(sample_weight):
        columns = zip(y.reshape(len(y), -1).T, outputs.reshape(len(y), -1).T, strict=True)
        covariances = [np.cov(a, b, aweights=sample_weight) for a, b in columns]
        return np.mean([c[0, 1] / np.sqrt(c[0, 0] * c[1, 1]) for c in covariances])

    def mape(sample_weight):
        return np.average(abs(outputs / y - 1).reshape(len(y), -1).mean(1), weights=sample_weight)

    functions = {
        "mae": sk.mean_absolute_error,
        "mse": sk.mean_squared_error,
        "rmse": sk.root_mean_squared_error,
        "r2": sk.r2_score,
    }
    references = {name: partial(function, y, outputs) for name, function in functions.items()}
    return {**references, "pearson": pearson, "mape": mape, "psnr": lambda **w: -10 * np.log10(references["mse"](**w))}


@pytest.mark.filterwarnings("ignore:.*lacks the precision")
@pytest.mark.parametrize(("offset", "scale"), [(0, 1), (1e6, 1), (0, 1e25), (3e-25, 1e-25)])
@pytest.mark.parametrize(("batch_size", "weighted"), CASES[:2])
def test_values_at_any_offset_and_scale(offset, scale, batch_size, weighted):
    generator = np.random.default_rng(0)
    y = offset + scale * generator.normal(size=(150, 2)) * [1, 5]
    outputs = (y + scale * generator.normal(size=y.shape) / 2).astype(np.float32)
    check("mae", outputs, y, of_values(y, outputs.astype(float)), batch_size, weighted, rel=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("batch_size", [4096, 30_000_000])
def test_tens_of_millions_of_rows(batch_size):
    generator = np.random.default_rng(0)
    y = 1000 + generator.standard_normal(30_000_000, np.float32)
    outputs = y + generator.standard_normal(len(y), np.float32) / 2
    references = of_values(y.astype(float), outputs.astype(float))
    check("mse", outputs, y, {name: references[name] for name in ("mse", "r2", "pearson")}, batch_size, False)
    labels, predicted = y > 999, outputs > 999
    found = scores("binary_cross_entropy", outputs - 999, labels, ["accuracy", "recall"], batch_size=batch_size)
    assert found["accuracy"] == pytest.approx(np.mean(labels == predicted), rel=1e-6)
    assert found["recall"] == pytest.approx(predicted[labels].mean(), rel=1e-6)


def test_f1_is_that_of_the_whole_set():
    logits = np.array([1, 1, 1, -1, -1, -1, -1, -1.0])
    assert scores("binary_cross_entropy", logits, [1, 1, 1, 0, 1, 0, 0, 0], ["f1"])["f1"] == pytest.approx(6 / 7)


def test_masks_and_images_are_scored_by_pixel():
    generator = np.random.default_rng(0)
    logits, masks = generator.normal(size=(6, 5, 5, 3)), generator.integers(0, 3, (6, 5, 5))
    found = scores("cross_entropy", logits, masks, ["iou"])
    assert found["iou"] == pytest.approx(sk.jaccard_score(masks.ravel(), logits.argmax(-1).ravel(), average="macro"))
    found = scores("binary_cross_entropy", logits[..., :1], masks > 0, ["dice"])
    assert found["dice"] == pytest.approx(sk.f1_score(masks.ravel() > 0, logits[..., 0].ravel() > 0))
    found = scores("mse", logits, logits + 25.5, [fk.metrics.PSNR(255), "pearson"])
    assert (found["psnr"], found["pearson"]) == pytest.approx((20, stats.pearsonr(logits.ravel(), logits.ravel())[0]))


def test_error_rates():
    assert [edit_distance(*pair) for pair in [("kitten", "sitting"), ("", "abc"), ("abc", ""), ("flaw", "lawn")]] == [
        3,
        3,
        3,
        2,
    ]
    alphabet = " _abct"

    def ids(*texts):
        return np.array([[alphabet.index(char) for char in text] for text in texts])

    options = {"to_text": lambda row: "".join(alphabet[i] for i in row), "pad": 1}
    metrics = [fk.metrics.CharErrorRate(**options), fk.metrics.WordErrorRate(**options)]
    found = scores("cross_entropy", np.eye(6)[ids("a bat_", "cab___")], ids("a cat_", "ab____"), metrics)
    assert (found["cer"], found["wer"]) == pytest.approx((2 / 7, 2 / 3))


@pytest.mark.parametrize(
    ("loss", "name", "outputs", "y"),
    [
        ("binary_cross_entropy", "precision", [-1.0, -1, -1], [0, 1, 1]),
        ("binary_cross_entropy", "matthews", [1.0, 1, 1], [0, 1, 1]),
        ("binary_cross_entropy", "auroc", [1.0, 2, 3], [1, 1, 1]),
        ("binary_cross_entropy", "average_precision", [1.0, 2, 3], [0, 0, 0]),
        ("mse", "r2", [1.0, 2, 3], [0.1, 0.1, 0.1]),
        ("mse", "pearson", [0.7, 0.7, 0.7], [1, 2, 3]),
        ("mse", "mape", [1.0, 2, 3], [0, 1, 2]),
    ],
)
def test_what_is_undefined_is_nan_with_one_warning_and_never_the_best(loss, name, outputs, y):
    trainer = quiet(fk.compile(Identity(), loss=loss, metrics=[name]), (outputs, y), (outputs, y), batch_size=1)
    with pytest.warns(fk.FitWarning, match=name) as caught:
        result = trainer.fit_with_early_stopping(3, monitor=f"val_{name}")
    assert (len(caught), result.best_epoch) == (1, None)
    assert np.isnan(result.history[f"val_{name}"]).all()


def test_outputs_of_nan_are_not_right_answers():
    model = fk.compile(Identity(np.nan), loss="cross_entropy")
    with pytest.warns(fk.FitWarning, match="loss"):
        assert np.isnan(model.evaluate((np.zeros((2, 3)), [0, 0]))["accuracy"])


def test_from_numpy_gets_the_users_labels_and_weights_but_no_training_set():
    logits, y, weights = np.eye(2)[[0, 1, 1, 0]], ["cat", "dog", "cat", "cat"], [1, 2, 3, 4]
    metrics = [
        fk.metrics.from_numpy(sk.cohen_kappa_score, name="kappa"),
        fk.metrics.from_numpy(sk.log_loss, on="preds"),
        "auroc",
    ]
    data = fk.Dataset(logits, y, weights=weights)
    history = quiet(fk.compile(Identity(), loss="cross_entropy", metrics=metrics), data, data).fit(1).history
    assert list(history) == ["loss", "val_loss", "val_kappa", "val_log_loss", "val_auroc", "lr"]
    assert history["val_kappa"] == pytest.approx(
        [sk.cohen_kappa_score(y, ["cat", "dog", "dog", "cat"], sample_weight=weights)]
    )
    assert history["val_log_loss"] == pytest.approx(history["val_loss"])
    with pytest.raises(fk.DataError, match="sample_weight"):
        scores("cross_entropy", logits, y, [fk.metrics.from_numpy(lambda t, p: 0)], weights)


@pytest.mark.parametrize(
    ("loss", "metric", "y"),
    [
        ("cross_entropy", "f1_binary", [0]),
        ("cross_entropy", "mae", [0]),
        ("binary_cross_entropy", "matthews", [[0, 1, 1]]),
    ],
)
def test_a_metric_that_does_not_fit_the_task_is_refused(loss, metric, y):
    with pytest.raises(fk.DataError, match=metric):
        scores(loss, np.zeros((1, 3)), y, [metric])


def test_scores_do_not_depend_on_steps_per_call():
    x = np.random.default_rng(0).normal(size=(2, 90)) + 100
    model = fk.compile(Identity(), loss="mse", metrics=["r2", "pearson", "rmse"])
    first, second = (quiet(model, tuple(x), batch_size=4, steps_per_call=n).fit(1).history for n in (1, 5))
    assert first == second
