import zipfile

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from flax import nnx
from helpers import Identity, Net, blobs, quiet
from scipy.optimize import minimize_scalar
from scipy.special import expit, softmax
from sklearn import metrics as sk
from sklearn.calibration import calibration_curve

import fitkit as fk


def random_case(seed, classes=4, rows=300):
    generator = np.random.default_rng(seed)
    y = generator.integers(0, max(2, classes), rows)
    signal = np.eye(classes)[y] if classes > 1 else y - 0.5
    logits = np.round(3 * signal + 2.5 * generator.normal(size=signal.shape), 1 if classes == 1 else 6)
    return logits, y, generator.uniform(0, 2, rows) if seed % 2 else None


def test_selecting_keeps_each_rows_place():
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
def test_arrays_are_read_by_their_shapes_and_targets(arguments, task, preds, decoded):
    later = {key: value for key, value in arguments.items() if key != "targets"}
    ways = [fk.Predictions(**arguments)]
    ways += [fk.Predictions(**later).with_targets(arguments["targets"])] if "targets" in arguments else []
    for p in ways:
        assert (p.task, p.decoded.ravel().tolist()) == (task, np.ravel(decoded).tolist())
        np.testing.assert_allclose(p.preds, preds)


@pytest.mark.parametrize("seed", range(4))
def test_counts_and_scores_agree_with_scikit_learn(seed):
    logits, numbers, w = random_case(seed)
    names = np.array(["d", "<b>", "$x$", "a"])
    p = fk.Predictions(logits, targets=numbers, weights=w).with_classes(names)
    y, guess, options = names[numbers], names[logits.argmax(1)], {"labels": names, "sample_weight": w}
    for normalize in (None, "true", "pred", "all"):
        expected = sk.confusion_matrix(y, guess, normalize=normalize, **options)
        np.testing.assert_allclose(p.confusion_matrix(normalize), expected)
    mistakes = sk.confusion_matrix(y, guess, **options) * (1 - np.eye(4))
    actual, predicted, count = p.most_confused(1)[0]
    assert mistakes[p.classes.index(actual), p.classes.index(predicted)] == pytest.approx(count) == mistakes.max()
    expected, report = sk.classification_report(y, guess, output_dict=True, **options), p.report()
    for name, scores in {**report, "macro avg": report.macro, "weighted avg": report.weighted}.items():
        assert list(scores.values()) == pytest.approx(list(expected[name].values()))
    assert report.accuracy == pytest.approx(expected["accuracy"]) == pytest.approx(p.score("accuracy"), 1e-6)
    assert p.score("matthews") == pytest.approx(sk.matthews_corrcoef(y, guess, sample_weight=w), 1e-5)
    area = sk.roc_auc_score(numbers, softmax(logits, 1), multi_class="ovr", sample_weight=w)
    assert p.score("auroc") == pytest.approx(area)
    kappa = sk.cohen_kappa_score
    assert p.score(fk.metrics.from_numpy(kappa)) == pytest.approx(kappa(y, guess, sample_weight=w))


def test_a_multi_label_report_and_regression_scores_agree_with_scikit_learn():
    generator = np.random.default_rng(0)
    outputs, y = generator.normal(size=(50, 3)), generator.integers(0, 2, (50, 3))
    report = fk.Predictions(outputs, targets=y).report()
    assert report.macro["f1"] == pytest.approx(sk.f1_score(y, outputs > 0, average="macro"))
    assert report.accuracy == sk.accuracy_score(y, outputs > 0)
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


def test_calibration_error():
    by_hand = fk.Predictions(preds=[[0.9, 0.1], [0.9, 0.1], [0.4, 0.6], [0.4, 0.6]], targets=[0, 1, 1, 1])
    assert by_hand.calibration_error(10) == pytest.approx(0.5 * abs(0.9 - 0.5) + 0.5 * abs(0.6 - 1))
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


def test_a_threshold_parts_confident_answers():
    p = fk.Predictions(np.float32([18, 19, 20, 21]), targets=[0, 0, 1, 1])
    assert p.with_threshold(p.best_threshold()).score("f1") == 1


def test_saved_predictions_come_back_whole(tmp_path):
    x, y = blobs()
    data = fk.Dataset(pd.DataFrame(x, columns=list("abcd")), np.array(["é", "=1", "c"])[y], weights=np.arange(50))
    p = fk.compile(Net(), loss="cross_entropy").get_preds(data, with_x=True).top_losses(7)
    p.save(tmp_path / "p")
    p.save(tmp_path / "p")
    loaded = fk.Predictions.load(tmp_path / "p")
    pd.testing.assert_frame_equal(loaded.to_pandas(), p.to_pandas())
    assert list(p.to_pandas()) == ["decoded", "target", "loss", "weight", "p_=1", "p_c", "p_é"]
    assert (loaded.classes, loaded.x.tolist()) == (p.classes, x[p.indices].tolist())
    fk.Predictions(jnp.ones((2, 3), jnp.bfloat16)).save(tmp_path / "half")
    assert fk.Predictions.load(tmp_path / "half").outputs.tolist() == [[1] * 3] * 2


def test_a_damaged_newer_or_foreign_file_is_refused(tmp_path):
    path = tmp_path / "p.npz"
    fk.Predictions(np.full(50, 1.5)).save(path)
    whole = path.read_bytes()
    for damaged in (whole[:-30], whole.replace(np.float64(1.5).tobytes(), bytes(8), 1), b""):
        path.write_bytes(damaged)
        with pytest.raises(fk.CheckpointError, match="cannot be opened"):
            fk.Predictions.load(path)
    np.savez(path, fitkit_predictions='{"format": "fitkit.predictions", "version": 2}')
    with pytest.raises(fk.CheckpointError, match="Upgrade"):
        fk.Predictions.load(path)
    np.savez(path, mine=[1])
    with pytest.raises(FileExistsError):
        fk.Predictions([1.0]).save(path)
    assert zipfile.ZipFile(path).namelist() == ["mine.npy"]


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
def test_what_does_not_fit_says_why(action, message):
    with pytest.raises(fk.DataError, match=message):
        action(fk.Predictions([[1.0, 2, 3], [3, 2, 1]]))


def test_importance_matches_the_formula_for_a_linear_model():
    """Shuffling a feature of variance 1 and weight w adds 2 w² to the squared error."""
    x = pd.DataFrame(np.random.default_rng(0).normal(size=(4000, 3)), columns=["a", "b", "c"])
    net, before = nnx.Linear(3, 1, rngs=nnx.Rngs(0)), x.copy()
    net.kernel[...] = jnp.array([[1.0], [3.0], [0.0]])
    data = (x, x.a + 3 * x.b)
    found = quiet(fk.compile(net, loss="mse"), data, data, batch_size=500).permutation_importance()
    assert list(found) == ["b", "a", "c"]
    assert list(found.values()) == pytest.approx([18, 2, 0], rel=0.06)
    assert x.equals(before)
    assert found.plot().get_yticklabels()[0].get_text() == found.to_pandas().index[0] == "b"


def test_importance_of_channels_by_a_metric():
    x = np.random.default_rng(0).normal(size=(200, 5, 2))
    model = fk.compile(nnx.Sequential(Identity(), lambda x: x[..., 1].sum(1)), loss="binary_cross_entropy")
    found = model.permutation_importance((x, x[..., 1].sum(1) > 0), metric="accuracy")
    assert (found.baseline, found[0], found[1]) == (1, 0, pytest.approx(0.5, abs=0.08))
