from types import SimpleNamespace

import numpy as np
import pytest
from scipy.optimize import minimize_scalar
from scipy.special import expit, softmax
from sklearn import metrics as sk
from sklearn.calibration import calibration_curve

import fitkit as fk


def random_case(seed, classes=4, rows=300):
    """Return noisy logits, their targets, and for odd seeds row weights. One class means one logit for each row."""
    generator = np.random.default_rng(seed)
    y = generator.integers(0, max(2, classes), rows)
    signal = np.eye(classes)[y] if classes > 1 else y - 0.5
    decimals = 1 if classes == 1 else 6  # Coarse rounding makes ties.
    logits = np.round(3 * signal + 2.5 * generator.normal(size=signal.shape), decimals)
    weights = generator.uniform(0, 2, rows) if seed % 2 else None
    return logits, y, weights


def test_selecting_keeps_each_rows_index():
    p = fk.Predictions(np.arange(6.0), x=np.arange(6) * 10).with_losses([1, 5, np.nan, 0, 5, 2])
    assert p[2:][[0, -1]].indices.tolist() == [2, 5]
    assert p[p.outputs > 3].x.tolist() == [40, 50]
    assert p[1:].top_losses(3).indices.tolist() == [2, 1, 4]
    assert (len(p.top_losses(99)), len(p[3]), len(p[p.outputs > 9])) == (6, 1, 0)
    assert p[4:].to_pandas().index.tolist() == [4, 5]
    assert "0 rows" in repr(p[[]])


@pytest.mark.parametrize(
    ("arguments", "task", "preds", "decoded"),
    [
        ({"outputs": [[0, np.log(3)]]}, "multiclass", [[0.25, 0.75]], [1]),
        ({"outputs": [[0.25, 0.75]]}, "multiclass", [[0.25, 0.75]], [1]),
        ({"preds": [[0.25, 0.75]], "classes": ["z", "a"]}, "multiclass", [[0.25, 0.75]], ["a"]),
        ({"preds": [[0.25, 0.75]], "classes": [7, 3], "targets": [7]}, "multiclass", [[0.25, 0.75]], [3]),
        ({"outputs": [np.log(3), -np.log(3)], "targets": [0, 1]}, "binary", [0.75, 0.25], [1, 0]),
        ({"preds": [0.75, 0.25], "targets": ["no", "yes"]}, "binary", [0.75, 0.25], ["yes", "no"]),
        ({"outputs": [[np.log(3), 0]], "targets": [[1, 1]]}, "multilabel", [[0.75, 0.5]], [[1, 0]]),
        ({"preds": [[0.9, 0.8]]}, "multilabel", [[0.9, 0.8]], [[1, 1]]),
        ({"outputs": [np.log(3)], "classes": ["no", "yes"]}, "binary", [0.75], ["yes"]),
        ({"outputs": [0.9, 0.6], "decoded": [1, 0], "targets": [1, 0]}, "binary", [0.9, 0.6], [1, 0]),
        ({"preds": [[1.0, 0]], "classes": [1, 2], "decoded": [1], "targets": [1]}, "multiclass", [[1, 0]], [1]),
        ({"outputs": [[2.5], [1]], "targets": [2.0, 3.0]}, "regression", [[2.5], [1]], [2.5, 1]),
    ],
)
def test_the_task_is_inferred_from_the_arrays(arguments, task, preds, decoded):
    ways = [fk.Predictions(**arguments)]
    if "targets" in arguments:
        without_targets = {key: value for key, value in arguments.items() if key != "targets"}
        ways.append(fk.Predictions(**without_targets).with_targets(arguments["targets"]))
    for p in ways:
        assert p.task == task
        assert p.decoded.ravel().tolist() == np.ravel(decoded).tolist()
        np.testing.assert_allclose(p.preds, preds)


NAMES = np.array(["d", "<b>", "$x$", "a"])


@pytest.fixture(params=range(4))
def case(request):
    """Predictions of four named classes, with the same labels and weights as arrays for scikit-learn."""
    logits, numbers, weights = random_case(request.param)
    return SimpleNamespace(
        predictions=fk.Predictions(logits, targets=numbers, weights=weights).with_classes(NAMES),
        logits=logits,
        numbers=numbers,
        actual=NAMES[numbers],
        predicted=NAMES[logits.argmax(1)],
        weights=weights,
    )


def reference(function, case, **options):
    return function(case.actual, case.predicted, sample_weight=case.weights, **options)


def test_the_confusion_matrix_agrees_with_scikit_learn(case):
    for normalize in (None, "true", "pred", "all"):
        expected = reference(sk.confusion_matrix, case, labels=NAMES, normalize=normalize)
        np.testing.assert_allclose(case.predictions.confusion_matrix(normalize), expected)


def test_the_most_confused_pair_is_the_largest_cell_off_the_diagonal(case):
    mistakes = reference(sk.confusion_matrix, case, labels=NAMES) * (1 - np.eye(4))
    actual, predicted, count = case.predictions.most_confused(1)[0]
    classes = case.predictions.classes
    assert mistakes[classes.index(actual), classes.index(predicted)] == pytest.approx(count) == mistakes.max()


def test_the_report_agrees_with_scikit_learn(case):
    expected = reference(sk.classification_report, case, labels=NAMES, output_dict=True)
    report = case.predictions.report()
    for name, scores in {**report, "macro avg": report.macro, "weighted avg": report.weighted}.items():
        assert list(scores.values()) == pytest.approx(list(expected[name].values()))
    assert report.accuracy == pytest.approx(expected["accuracy"])
    assert expected["accuracy"] == pytest.approx(case.predictions.score("accuracy"), 1e-6)


def test_classification_scores_agree_with_scikit_learn(case):
    p = case.predictions
    assert p.score("matthews") == pytest.approx(reference(sk.matthews_corrcoef, case), 1e-5)
    area = sk.roc_auc_score(case.numbers, softmax(case.logits, 1), multi_class="ovr", sample_weight=case.weights)
    assert p.score("auroc") == pytest.approx(area)
    kappa = sk.cohen_kappa_score
    assert p.score(fk.metrics.from_numpy(kappa)) == pytest.approx(reference(kappa, case))


def test_a_multilabel_report_agrees_with_scikit_learn():
    generator = np.random.default_rng(0)
    outputs = generator.normal(size=(50, 3))
    y = generator.integers(0, 2, (50, 3))
    report = fk.Predictions(outputs, targets=y).report()
    assert report.macro["f1"] == pytest.approx(sk.f1_score(y, outputs > 0, average="macro"))
    assert report.accuracy == sk.accuracy_score(y, outputs > 0)


def test_a_regression_score_agrees_with_scikit_learn():
    generator = np.random.default_rng(0)
    outputs = generator.normal(size=(50, 3))
    values = outputs + generator.normal(size=(50, 3))
    assert fk.Predictions(outputs, targets=values).score("r2") == pytest.approx(sk.r2_score(values, outputs), 1e-5)


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("classes", [1, 2, 5])
def test_the_best_temperature_has_the_lowest_log_loss(seed, classes):
    logits, y, w = random_case(seed, classes)
    p = fk.Predictions(logits, targets=y, weights=w, losses=np.zeros(len(y)))

    def log_loss(temperature):
        chances = expit(logits / temperature) if classes == 1 else softmax(logits / temperature, 1)
        return sk.log_loss(y, chances, sample_weight=w)

    best = minimize_scalar(log_loss, bounds=(0.1, 20), options={"xatol": 1e-7})
    assert p.best_temperature() == pytest.approx(best.x, 1e-4)
    assert p.with_temperature(p.best_temperature()).score("loss") == pytest.approx(best.fun)


def test_the_calibration_error_matches_a_computation_by_hand():
    by_hand = fk.Predictions(preds=[[0.9, 0.1], [0.9, 0.1], [0.4, 0.6], [0.4, 0.6]], targets=[0, 1, 1, 1])
    assert by_hand.calibration_error(10) == pytest.approx(0.5 * abs(0.9 - 0.5) + 0.5 * abs(0.6 - 1))


def test_the_reliability_diagram_agrees_with_scikit_learn():
    logits, y, _ = random_case(0, 1)
    dots = fk.Predictions(logits, targets=y).plot_reliability(10).collections[0].get_offsets()
    np.testing.assert_allclose(dots.T[::-1], calibration_curve(y, expit(logits), n_bins=10, strategy="uniform"))


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("classes", [1, 2])
@pytest.mark.parametrize(("name", "metric"), [("f1", sk.f1_score), ("matthews", sk.matthews_corrcoef)])
def test_no_threshold_beats_the_best(seed, classes, name, metric):
    logits, y, w = random_case(seed, classes, rows=40)
    p = fk.Predictions(logits.astype(np.float32), targets=y, weights=w)
    chances = p.preds if classes == 1 else p.preds[:, 1]
    best = max(metric(y, chances >= limit, sample_weight=w) for limit in chances)
    assert p.with_threshold(p.best_threshold(name)).score(name) == pytest.approx(best, 1e-5)


def test_a_threshold_separates_probabilities_that_round_to_one_in_float32():
    p = fk.Predictions(np.float32([18, 19, 20, 21]), targets=[0, 0, 1, 1])
    assert p.with_threshold(p.best_threshold()).score("f1") == 1


@pytest.mark.parametrize(
    ("action", "message"),
    [
        (lambda p: p.confusion_matrix(), r"needs targets.*with_targets"),
        (lambda p: p.top_losses(1), r"needs losses.*with_losses"),
        (lambda p: p.with_losses([1, 2]).plot_top_losses(), "with_x=True"),
        (lambda p: p.with_targets([0, 1]).plot_residuals(), "is for regression tasks"),
        (lambda p: p.with_targets([0, 1]).best_threshold(), "two classes, but there are 3"),
        (lambda p: p.with_targets([0, 1])[:0].report(), "at least one row"),
        (lambda p: p.with_targets([1, 3]), "1-based"),
        (lambda p: p.with_targets([0]), "each of the 2 rows"),
        (lambda p: p.with_classes(list("abc")).with_targets(["a", "q"]), "'q' at row 1"),
        (lambda p: p.with_classes(list("aab")), "3 different names"),
        (lambda p: fk.Predictions([0.5, 7], targets=[2.5, 1]).report(), "these are regression"),
        (lambda p: fk.Predictions([[np.nan, 1]], targets=[0]).confusion_matrix(), "row 0, whose outputs"),
    ],
)
def test_an_unusable_request_is_refused_with_its_reason(action, message):
    with pytest.raises(fk.DataError, match=message):
        action(fk.Predictions([[1.0, 2, 3], [3, 2, 1]]))
