"""Every metric agrees with scikit-learn or SciPy, which score the whole set in float64."""

from functools import partial

import numpy as np
import pytest
from helpers import Identity
from scipy import special, stats
from sklearn import metrics as sk

import fitkit as fk

# Each case is a batch size, and whether the rows have weights.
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
    """Return the scores of a model that returns `outputs`."""
    model = fk.compile(Identity(), loss=loss, metrics=list(metrics))
    return model.evaluate(fk.Dataset(outputs, y, weights=weights), batch_size=batch_size)


def check(loss, outputs, y, references, batch_size, weighted, rel=1e-5):
    """Assert that each metric named in `references` agrees with its function of `sample_weight`."""
    weights = np.random.default_rng(1).integers(0, 40, len(y)) / 7 if weighted else None
    found = scores(loss, outputs, y, references, weights, batch_size)
    for name, reference in references.items():
        assert found[name] == pytest.approx(reference(sample_weight=weights), rel=rel, abs=0), name


def averaged(y, predicted, default):
    """Return the references of the averaged metrics. `default` is the average that a bare name should mean."""
    forms = {"": default, "_micro": "micro", "_macro": "macro", "_weighted": "weighted"}
    return {
        name + suffix: partial(function, y, predicted, average=average, zero_division=0)
        for name, function in AVERAGED.items()
        for suffix, average in forms.items()
    }


def of_labels(y, predicted, **functions):
    """Return the references of accuracy, Hamming loss and any further functions of the labels."""
    functions = {"accuracy": sk.accuracy_score, "hamming": sk.hamming_loss, **functions}
    return {name: partial(function, y, predicted) for name, function in functions.items()}


SINGLE_LABEL = {"balanced_accuracy": sk.balanced_accuracy_score, "matthews": sk.matthews_corrcoef}


@pytest.mark.parametrize(("batch_size", "weighted"), CASES)
def test_multiclass_metrics_agree_with_sklearn(batch_size, weighted):
    generator = np.random.default_rng(batch_size)
    y = generator.integers(0, 4, 150)
    logits = (generator.normal(size=(150, 4)) + np.eye(4)[y] - [0, 0, 0, 9]).round(1).astype(np.float32)
    preds = special.softmax(logits.astype(float), 1)
    predicted = logits.argmax(1)
    references = {
        **averaged(y, predicted, "macro"),
        **of_labels(y, predicted, **SINGLE_LABEL),
        "top_2": partial(sk.top_k_accuracy_score, y, logits, k=2),
        "auroc": partial(sk.roc_auc_score, y, preds, multi_class="ovr"),
        "average_precision": partial(sk.average_precision_score, np.eye(4)[y], preds),
        "perplexity": lambda **weights: np.exp(sk.log_loss(y, preds, **weights)),
    }
    check("cross_entropy", logits, y, references, batch_size, weighted, rel=1e-4)


def yes_or_no_case(shape, seed):
    """Return random logits, and targets of 0 or 1 that they mostly get right."""
    generator = np.random.default_rng(seed)
    y = generator.integers(0, 2, shape)
    logits = (generator.normal(size=y.shape) + y - 0.5).round(1).astype(np.float32)
    return logits, y


def of_rankings(y, logits):
    """Return the references of the metrics that rank yes-or-no cases."""
    return {
        "auroc": partial(sk.roc_auc_score, y, logits),
        "average_precision": partial(sk.average_precision_score, y, logits),
    }


@pytest.mark.parametrize(
    ("loss", "to_outputs", "batch_size", "weighted"),
    [
        pytest.param("binary_cross_entropy", lambda logits: logits[:, None], 7, True, id="one column"),
        pytest.param("binary_cross_entropy", lambda logits: logits, 64, False, id="flat"),
        pytest.param("cross_entropy", lambda logits: np.stack([0 * logits, logits], -1), 16, True, id="two columns"),
    ],
)
def test_binary_metrics_agree_with_sklearn(loss, to_outputs, batch_size, weighted):
    logits, y = yes_or_no_case(150, seed=batch_size)
    references = {
        **averaged(y, logits > 0, "binary"),
        **of_labels(y, logits > 0, **SINGLE_LABEL),
        **of_rankings(y, logits),
    }
    check(loss, to_outputs(logits), y, references, batch_size, weighted)


def test_multi_label_metrics_agree_with_sklearn():
    logits, y = yes_or_no_case((150, 3), seed=16)
    references = {**averaged(y, logits > 0, "macro"), **of_labels(y, logits > 0), **of_rankings(y, logits)}
    check("binary_cross_entropy", logits, y, references, batch_size=16, weighted=True)


def of_values(y, outputs):
    """Return the references of the regression metrics."""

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
def test_regression_metrics_stay_accurate_at_extreme_magnitudes(offset, scale, batch_size, weighted):
    generator = np.random.default_rng(0)
    y = offset + scale * generator.normal(size=(150, 2)) * [1, 5]
    outputs = (y + scale * generator.normal(size=y.shape) / 2).astype(np.float32)
    check("mae", outputs, y, of_values(y, outputs.astype(float)), batch_size, weighted, rel=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("batch_size", [4096, 30_000_000])
def test_scores_stay_accurate_over_tens_of_millions_of_rows(batch_size):
    generator = np.random.default_rng(0)
    y = 1000 + generator.standard_normal(30_000_000, np.float32)
    outputs = y + generator.standard_normal(len(y), np.float32) / 2
    references = of_values(y.astype(float), outputs.astype(float))
    check("mse", outputs, y, {name: references[name] for name in ("mse", "r2", "pearson")}, batch_size, False)
    labels = y > 999
    predicted = outputs > 999
    found = scores("binary_cross_entropy", outputs - 999, labels, ["accuracy", "recall"], batch_size=batch_size)
    assert found["accuracy"] == pytest.approx(np.mean(labels == predicted), rel=1e-6)
    assert found["recall"] == pytest.approx(predicted[labels].mean(), rel=1e-6)


def test_f1_is_that_of_the_whole_set():
    logits = np.array([1, 1, 1, -1, -1, -1, -1, -1.0])
    assert scores("binary_cross_entropy", logits, [1, 1, 1, 0, 1, 0, 0, 0], ["f1"])["f1"] == pytest.approx(6 / 7)


@pytest.fixture
def logits_with_masks():
    generator = np.random.default_rng(0)
    return generator.normal(size=(6, 5, 5, 3)), generator.integers(0, 3, (6, 5, 5))


def test_multiclass_masks_are_scored_by_pixel(logits_with_masks):
    logits, masks = logits_with_masks
    found = scores("cross_entropy", logits, masks, ["iou"])
    assert found["iou"] == pytest.approx(sk.jaccard_score(masks.ravel(), logits.argmax(-1).ravel(), average="macro"))


def test_binary_masks_are_scored_by_pixel(logits_with_masks):
    logits, masks = logits_with_masks
    found = scores("binary_cross_entropy", logits[..., :1], masks > 0, ["dice"])
    assert found["dice"] == pytest.approx(sk.f1_score(masks.ravel() > 0, logits[..., 0].ravel() > 0))


def test_images_are_scored_by_pixel(logits_with_masks):
    images, _ = logits_with_masks
    found = scores("mse", images, images + 25.5, [fk.metrics.PSNR(255), "pearson"])
    assert found["psnr"] == pytest.approx(20)
    assert found["pearson"] == pytest.approx(stats.pearsonr(images.ravel(), images.ravel())[0])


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
