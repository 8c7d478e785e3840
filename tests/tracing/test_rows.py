"""Following rows through traces of losses and models. Nothing here is compiled."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from fitkit.losses.dependence import dependence_of
from fitkit.tracing.dataflow import graph_of
from fitkit.tracing.rows import Mixing, follow_rows

ROWS = 4  # This is also the number of features, so that no size gives the rows away.
MATRIX = jax.ShapeDtypeStruct((ROWS, ROWS), np.float32)
W = np.ones((ROWS, ROWS), np.float32)


def own_class(o, t):
    return jax.nn.log_softmax(o)[jnp.arange(len(o)), t.argmax(1)]


LOSSES = {
    "each row": (Mixing.NONE, lambda o, t: optax.softmax_cross_entropy_with_integer_labels(o, t.argmax(1))),
    "cosine": (Mixing.NONE, optax.cosine_distance),
    "indexed by row": (Mixing.NONE, own_class),
    "mean": (Mixing.MEAN, lambda o, t: 0.5 * ((o - t) ** 2).mean() + abs(o).mean()),
    "mean by hand": (Mixing.MEAN, lambda o, t: 0.3 / len(o) * abs(o - t).sum()),
    "divided first": (Mixing.MEAN, lambda o, t: (abs(o - t) / o.size).sum()),
    "divided by a count": (Mixing.MEAN, lambda o, t: abs(o - t).sum() / jnp.ones_like(t).sum()),
    "average": (Mixing.MEAN, lambda o, t: jnp.average(abs(o - t))),
    "mean of a dot product": (Mixing.MEAN, lambda o, t: jnp.vdot(o, t) / len(o)),
    "rows plus a mean": (Mixing.MEAN, lambda o, t: abs(o - t).sum(1) + 0.1 * (o**2).mean()),
    "mean of vmap": (Mixing.MEAN, lambda o, t: jax.vmap(lambda a, b: a @ b + a[b.argmax()])(o, t).mean()),
    "ranking within each row": (Mixing.MEAN, optax.losses.ranking_softmax_loss),
    "sum": (Mixing.SUM, lambda o, t: ((o - t) ** 2).sum() / ROWS),
    "sum of own classes": (Mixing.SUM, lambda o, t: -own_class(o, t).sum()),
    "mean plus sum": (Mixing.SUM, lambda o, t: abs(o - t).mean() + (o**2).sum()),
    "masked mean": (Mixing.RATIO, lambda o, t: (o * (t > 0)).sum() / jnp.maximum((t > 0).sum(), 1)),
    "mean where": (Mixing.RATIO, lambda o, t: jnp.mean(o, where=t > 0)),
    "root of a mean": (Mixing.POOLED, lambda o, t: jnp.sqrt(((o - t) ** 2).mean())),
    "maximum": (Mixing.POOLED, lambda o, t: abs(o - t).max()),
    "R2": (Mixing.MIXED, lambda o, t: 1 - ((o - t) ** 2).sum() / ((t - t.mean()) ** 2).sum()),
    "correlation": (Mixing.MIXED, lambda o, t: jnp.corrcoef(o[:, 0], t[:, 0])[0, 1]),
    "InfoNCE": (Mixing.MIXED, lambda o, t: -jnp.diag(jax.nn.log_softmax(o @ t.T)).mean()),
    "median": (Mixing.MIXED, lambda o, t: jnp.median(abs(o - t))),
    "neighbours": (Mixing.MIXED, lambda o, t: abs(o[1:] - o[:-1]).mean()),
    "diagonal of pairs": (Mixing.UNKNOWN, lambda o, t: jnp.diag(o @ t.T).mean()),
    "a value that rows share": (Mixing.UNKNOWN, lambda o, t: abs(o - t).mean() * o[0, 0]),
}


@pytest.mark.parametrize("name", LOSSES)
def test_the_trace_shows_how_a_loss_combines_rows(name):
    expected, loss = LOSSES[name]
    assert dependence_of(loss, MATRIX, MATRIX).mixing is expected


def recurrent(x):
    _, states = jax.lax.scan(lambda h, column: (jnp.tanh(h @ W + column[:, None]), h), jnp.zeros_like(x), x.T)
    return states.mean(0)


def attention(x):
    return jax.nn.softmax(x @ x.mT) @ x


def two_towers(x):
    first, second = jnp.split(jnp.tanh(jnp.concatenate([x, -x]) @ W), 2)
    return first - second


def sorted_and_back(x):
    order = jnp.argsort(x[:, 0])
    return (x[order] @ W)[jnp.argsort(order)]


SEPARATE = {
    "layer norm": lambda x: jax.nn.standardize(x @ W),
    "recurrent": recurrent,
    "attention within a row": lambda x: attention(x.reshape(-1, 2, 2)),
    "flattened positions": lambda x: (x.reshape(-1, 2) @ W[:2]).reshape(ROWS, -1),
    "convolution": lambda x: jax.lax.conv(x[:, None], W[None, :1, :2], (1,), "SAME"),
    "embedding": lambda x: jnp.take(W, x.astype(int), axis=0).sum(1),
    "two towers": two_towers,
    "stacked": lambda x: jnp.stack([x, 2 * x]).cumsum(2).sum(0).at[:, 0].set(0),
}


def mixing_of(model):
    graph = graph_of(jax.make_jaxpr(model)(MATRIX))
    return follow_rows(graph, graph.inputs)[graph.outputs[0]].mixing


@pytest.mark.parametrize("name", SEPARATE)
def test_rows_are_followed_through_ordinary_layers(name):
    model = SEPARATE[name]
    assert mixing_of(model) is Mixing.NONE
    assert mixing_of(lambda x: jax.nn.softmax(model(x), axis=0)) is Mixing.MIXED


@pytest.mark.parametrize(
    "model", [attention, lambda x: x / x.max(), lambda x: x / jnp.linalg.norm(x), lambda x: x.cumsum(0)]
)
def test_an_operation_across_the_batch_mixes_rows(model):
    assert mixing_of(model) is Mixing.MIXED


@pytest.mark.parametrize("model", [sorted_and_back, lambda x: jax.lax.map(jnp.sin, x), lambda x: jnp.exp(x - x.max())])
def test_what_may_be_undone_later_is_not_taken_for_mixing(model):
    assert mixing_of(model) is Mixing.UNKNOWN
