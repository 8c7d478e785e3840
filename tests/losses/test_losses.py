"""The named losses against references, and how users' loss functions are called and averaged."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import Identity, mean_output, quiet
from sklearn import metrics

import fitkit as fk

generator = np.random.default_rng(0)
LOGITS = generator.normal(size=(11, 3)).astype(np.float32) * 2
LABELS = np.arange(11) % 3
SOFTMAX = np.exp(LOGITS) / np.exp(LOGITS).sum(1, keepdims=True)


def evaluate(loss, x, y, weights=None, batch_size=4, **options):
    """Return the scores of a model whose outputs are `x`."""
    model = fk.compile(Identity(), loss=loss, **options)
    return model.evaluate(fk.Dataset(x, y, weights=weights), batch_size=batch_size)


@pytest.mark.parametrize(
    "targets", [LABELS, LABELS[:, None], LABELS.astype(float), np.eye(3)[LABELS], np.array(["a", "b", "c"])[LABELS]]
)
def test_cross_entropy_takes_every_form_of_label(targets):
    scores = evaluate("cross_entropy", LOGITS, targets)
    assert scores["loss"] == pytest.approx(metrics.log_loss(LABELS, SOFTMAX), rel=1e-5)
    assert scores["accuracy"] == pytest.approx(metrics.accuracy_score(LABELS, LOGITS.argmax(1)))


@pytest.mark.parametrize("name", ["mse", "mae", "huber", "binary_cross_entropy", "cross_entropy"])
def test_a_named_loss_agrees_with_numpy(name):
    targets = SOFTMAX[::-1]
    gap = abs(LOGITS - targets)
    sigmoid = 1 / (1 + np.exp(-LOGITS))
    expected = {
        "mse": gap**2,
        "mae": gap,
        "huber": np.where(gap < 1, gap**2 / 2, gap - 0.5),
        "binary_cross_entropy": -targets * np.log(sigmoid) - (1 - targets) * np.log(1 - sigmoid),
        "cross_entropy": -(targets * np.log(SOFTMAX)).sum(1),
    }
    assert evaluate(name, LOGITS, targets)["loss"] == pytest.approx(expected[name].mean(), rel=1e-5)


def test_sequence_labels_are_averaged_over_positions():
    scores = evaluate("cross_entropy", LOGITS[:10].reshape(5, 2, 3), LABELS[:10].reshape(5, 2))
    assert scores["loss"] == pytest.approx(metrics.log_loss(LABELS[:10], SOFTMAX[:10]), rel=1e-5)


@pytest.mark.parametrize(
    "loss",
    [
        "mse",
        optax.l2_loss,
        lambda o, t: (o - t) ** 2,
        lambda o, t: jnp.mean((o - t) ** 2),
        lambda o, t: (o[:, 0] - t) ** 2,
        lambda o, t: (o.squeeze(-1) - t) ** 2,
        lambda o, t: (o - t[:, None]) ** 2,
    ],
)
def test_a_trailing_axis_of_one_is_aligned(loss):
    def gap(outputs, targets):
        return abs(outputs - targets)

    assert dict(evaluate(loss, [[1.0], [2.0], [3.0]], [1, 2, 3], metrics=[gap])) == {"loss": 0, "gap": 0}


def test_a_trailing_axis_of_the_targets_is_aligned_too():
    assert evaluate(lambda o, t: (o - t) ** 2, [1.0, 2.0, 3.0], [[1], [2], [3]])["loss"] == 0
    assert evaluate(lambda o, t: (o[:, 0] - t) ** 2, [[1.0], [2], [3]], [[1], [2], [3]])["loss"] == 0


def rank_net(scores, relevance):
    return (jax.nn.softplus(scores.T - scores) * (relevance > relevance.T)).mean()


SCORES = LOGITS[:, :1]
GRADES = LABELS.astype(np.float32)


@pytest.mark.parametrize(
    ("function", "targets"),
    [
        (rank_net, GRADES[:, None]),
        (lambda s, y: ((s.T - s) ** 3 * (y[:, None] > y)).mean(), GRADES),
        (lambda s, y: (abs(s - s.ravel()) * y).mean(), GRADES),
        (lambda s, y: abs(s - y.T).min(1), GRADES[:, None]),
        (lambda s, y: abs(s - y[None, :]).min(1), GRADES),
        (lambda s, y: (s @ y.T).max(1), GRADES[:, None]),
    ],
)
def test_a_function_that_pairs_rows_on_purpose_gives_what_a_direct_call_gives(function, targets):
    expected = float(function(SCORES, targets).mean())
    scores = evaluate(function, SCORES, targets, batch_size=11, metrics=[fk.metrics.from_rows(function, "metric")])
    assert dict(scores) == pytest.approx({"loss": expected, "metric": expected}, 1e-5)


def test_predictions_score_a_pairwise_function_as_a_direct_call_does():
    predictions = fk.Predictions(SCORES, targets=GRADES[:, None], task="regression")
    assert predictions.score(rank_net) == pytest.approx(float(rank_net(SCORES, GRADES[:, None])), 1e-5)


def test_aligning_one_term_keeps_the_pairs_of_another():
    scores = evaluate(lambda s, y: rank_net(s, y) + ((s - y) ** 2).mean(), SCORES, GRADES, batch_size=11)
    expected = float(rank_net(SCORES, GRADES[:, None])) + ((SCORES[:, 0] - GRADES) ** 2).mean()
    assert scores["loss"] == pytest.approx(expected, 1e-5)


def test_in_a_tree_only_the_arrays_that_broadcast_by_accident_are_aligned():
    def loss(outputs, targets):
        return rank_net(outputs["rank"], targets["rank"]) + jnp.where(targets["size"] > 0, outputs["size"], 0).mean()

    model = fk.compile(Identity(), loss=loss, forward=lambda module, x, train: {"rank": module(x), "size": 2 * x})
    expected = float(rank_net(SCORES, GRADES[:, None])) + (2 * SCORES[:, 0] * (GRADES > 0)).mean()
    assert model.evaluate((SCORES, {"rank": GRADES[:, None], "size": GRADES}))["loss"] == pytest.approx(expected, 1e-5)


def test_a_trailing_axis_is_not_broadcast_over_wider_targets():
    with pytest.raises(fk.ShapeError, match=r"\(4, 1\).*\(4, 3\)"):
        evaluate(lambda o, t: (o - t) ** 2, np.ones((4, 1)), np.ones((4, 3), int))


def test_a_column_of_labels_suits_a_loss_of_integer_labels():
    loss = optax.softmax_cross_entropy_with_integer_labels
    scores = evaluate(loss, LOGITS, LABELS[:, None], metrics=["accuracy"])
    assert scores["accuracy"] == pytest.approx(np.mean(LOGITS.argmax(1) == LABELS))


@pytest.mark.parametrize("loss", ["mse", "binary_cross_entropy", lambda o, t: (o - t) ** 2])
def test_a_mismatch_names_both_shapes_even_if_it_happens_to_broadcast(loss):
    with pytest.raises(fk.ShapeError, match=r"\(3, 3\).*\(3,\)"):
        evaluate(loss, np.zeros((3, 3)), np.zeros(3))


@pytest.mark.parametrize("batch_size", [1, 2, 3, 4, 8])
@pytest.mark.parametrize("loss", [mean_output, lambda o, t: o.mean()])
def test_short_last_batch_counts_by_rows(batch_size, loss):
    data = (np.array([1.0, 1, 1, 1, 6]), np.zeros(5))
    history = quiet(fk.compile(Identity(), loss=loss), data, data, batch_size=batch_size).fit(1).history
    assert history["loss"] == history["val_loss"] == pytest.approx([2.0])


def test_row_weights_reach_every_score():
    def hits(outputs, targets):
        return targets

    scores = evaluate(mean_output, [1.0, 1, 4], [1, 1, 0], [1, 1, 2], metrics=[hits], batch_size=1)
    assert dict(scores) == {"loss": 2.5, "hits": 0.5}


def test_a_scalar_loss_refuses_row_weights():
    with pytest.raises(fk.ShapeError, match="one value per row"):
        evaluate(lambda o, t: o.mean(), [1.0, 2], [0, 0], [1, 2])


def test_a_batch_of_zero_weights_is_no_nan():
    data = fk.Dataset([1.0, 1, 3, 3], np.zeros(4), weights=[0, 0, 1, 1])
    history = quiet(fk.compile(Identity(), loss=mean_output), data, batch_size=2, shuffle=False).fit(1).history
    assert history["loss"] == [3]


def test_extra_terms_are_logged():
    scores = evaluate(lambda o, t: (o + t, {"part": t}), [1.0, 2, 3], [0, 0, 6])
    assert dict(scores) == {"loss": 4, "part": 2}


def test_binary_accuracy_reads_logits():
    assert evaluate("binary_cross_entropy", [[0.2], [-0.2]], [1, 0])["accuracy"] == 1


def test_a_multi_label_row_is_right_only_if_all_its_labels_are():
    assert evaluate("binary_cross_entropy", [[1.0, -1], [1, 1]], [[1, 0], [1, 0]])["accuracy"] == 0.5
