"""A network for the rows of an `fk.Table`.

It draws on Gorishniy, Rubachev and Babenko, "On Embeddings for Numerical Features in Tabular Deep Learning" (2022), and
on Holzmüller, Grinsztajn and Steinwart, "Better by Default" (2024).
"""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from fitkit.base.arguments import number_within, whole_number
from fitkit.prepare.tables.categories import CategoryColumn
from fitkit.prepare.tables.kinds import Column
from fitkit.prepare.tables.scaling import QUANTILES, scaled
from fitkit.prepare.tables.table import Table, layout

_FREQUENCIES = 8
_KNOT_DECIMALS = 3  # Knots closer than this would give ramps so steep that rounding shows.
_NUMBER_WIDTH = 4
_CATEGORY_WIDTH = 8
# A parameter that is stored divided by its pace learns that many times as fast, under an optimizer such as Adam.
_GATE_PACE = 10.0
_NUMBER_PACE = 2.5
_DROPOUT_FOR_CLASSES = 0.4
_DROPOUT_FOR_QUANTITY = 0.1


class TableNet(nnx.Module):
    """A network for a table, which serves as a strong default.

    Each number gets learned functions of itself that bend at its quantiles, with which the network can follow
    thresholds. A column of many categories gets a learned embedding. A learned gate on each feature lets the network
    fade out useless columns, and a multilayer perceptron with dropout follows. A quantity needs finer detail than
    classes do, so for one the numbers also get learned waves, and the layers get shortcuts.

    It takes (rows, `table.width`) and returns (rows, `table.outputs`).

    Args:
        table: The `fk.Table` whose rows it takes. Pass the same one to `fk.compile(prepare=...)`.
        hidden: The width of each hidden layer.
        dropout: The share of the hidden units that is dropped in training. The default is 0.1 for a quantity and 0.4
            for classes.
        outputs: The number of outputs, in place of `table.outputs`. "binary_cross_entropy" needs 1.
        rngs: The source of the initial weights and of the dropout. The default is `nnx.Rngs(0)`.

    Example:
        >>> table = Table({"area": [50, 80, 65], "price": [210.0, 330.0, 250.0]}, target="price")
        >>> TableNet(table, hidden=(8,))(np.zeros((2, table.width), np.float32)).shape
        (2, 1)
    """

    def __init__(
        self,
        table: Table,
        *,
        hidden: Sequence[int] = (128, 128),
        dropout: float | None = None,
        outputs: int | None = None,
        rngs: nnx.Rngs | None = None,
    ) -> None:
        if not isinstance(table, Table):
            raise TypeError(
                f"TableNet needs an fk.Table, but got a {type(table).__name__}. "
                "Use fk.nets.TableNet(fk.Table(train_frame, target=...))."
            )
        if not isinstance(hidden, Sequence):
            raise ValueError(f"hidden is {hidden!r}, but it must list the width of each layer, as (128, 128) does.")
        widths = [whole_number("a width in hidden", width) for width in hidden]
        is_quantity = table.classes is None
        if dropout is None:
            dropout = _DROPOUT_FOR_QUANTITY if is_quantity else _DROPOUT_FOR_CLASSES
        outputs = table.outputs if outputs is None else whole_number("outputs", outputs)
        rngs = nnx.Rngs(0) if rngs is None else rngs

        self.features = Features(table, has_waves=is_quantity, rngs=rngs)
        width = self.features.width
        self.gates = nnx.Param(jnp.zeros(width))
        self.layers: nnx.List[nnx.Linear] = nnx.List()
        for next_width in widths:
            self.layers.append(nnx.Linear(width, next_width, rngs=rngs))
            width = next_width
        self.dropout = nnx.Dropout(number_within("dropout", dropout, 0, 0.99), rngs=rngs)
        small = nnx.initializers.variance_scaling(0.01, "fan_in", "normal")
        self.head = nnx.Linear(width, outputs, kernel_init=small, rngs=rngs)
        self.shortcut = nnx.Param(jnp.zeros((self.features.width, outputs))) if is_quantity else None

    def __call__(self, x: jax.Array) -> jax.Array:
        features = self.features(x) * (1 + _GATE_PACE * self.gates[...])
        hidden = features
        for number, layer in enumerate(self.layers):
            change = self.dropout(nnx.gelu(layer(hidden)))
            is_residual = self.shortcut is not None and number > 0 and change.shape == hidden.shape
            hidden = hidden + change if is_residual else change
        outputs = self.head(hidden)
        return outputs if self.shortcut is None else outputs + features @ self.shortcut[...]


class Positions(nnx.Variable):
    """Where some floats lie in a prepared row. They never train, and are saved and loaded with the weights.

    A loaded model also takes the stored table, whose columns may lie in another order.
    """


class Features(nnx.Module):
    """A table's floats, with embeddings of its quantities, and others in place of its categories' codes."""

    def __init__(self, table: Table, *, has_waves: bool, rngs: nnx.Rngs) -> None:
        plain: list[int] = []
        continuous: list[int] = []
        knots: list[np.ndarray] = []
        self.embeddings: nnx.List[CategoryEmbedding] = nnx.List()
        for column, start in layout(table):
            continuous += range(start, start + column.continuous)
            knots += _knots_of(column)
            if isinstance(column, CategoryColumn) and column.bits:
                plain.append(start)
                self.embeddings.append(CategoryEmbedding(start + 1, len(column.categories), rngs=rngs))
            else:
                plain += range(start, start + column.width)

        self.table_width = table.width
        self.plain = Positions(jnp.array(plain, jnp.int32))
        self.continuous = Positions(jnp.array(continuous, jnp.int32)) if continuous else None
        self.numbers = NumberEmbedding(knots, has_waves, rngs=rngs) if continuous else None
        self.width = len(plain) + _NUMBER_WIDTH * len(continuous) + _CATEGORY_WIDTH * len(self.embeddings)

    def __call__(self, x: jax.Array) -> jax.Array:
        if x.shape[-1] != self.table_width:
            raise ValueError(
                f"This TableNet takes rows of {self.table_width} floats, but got {x.shape[-1]}. Pass the table that it "
                "was built from to fk.compile, as prepare=table."
            )
        parts = [_take(x, self.plain), *(embedding(x) for embedding in self.embeddings)]
        if self.numbers is not None and self.continuous is not None:
            parts.append(self.numbers(_take(x, self.continuous)))
        return jnp.concatenate(parts, axis=-1)


class NumberEmbedding(nnx.Module):
    """Turns each quantity into a few learned mixtures of ramps, and optionally of waves.

    A ramp rises from one quantile to the next, and is flat elsewhere. The waves learn their frequencies and phases.
    """

    def __init__(self, knots: Sequence[np.ndarray], has_waves: bool, *, rngs: nnx.Rngs) -> None:
        self.ramps = Ramps(jnp.asarray(np.stack([_ramps_through(own) for own in knots], axis=1)))
        # The mixtures start at zero, so that the network begins as a smooth one.
        self.ramp_mixtures = nnx.Param(jnp.zeros((len(knots), QUANTILES - 1, _NUMBER_WIDTH)))
        self.has_waves = has_waves
        if has_waves:
            shape = (len(knots), _FREQUENCIES)
            self.frequencies = nnx.Param(jax.random.normal(rngs.params(), shape))
            self.phases = nnx.Param(jax.random.uniform(rngs.params(), shape))
            mixtures = jax.random.normal(rngs.params(), (*shape, _NUMBER_WIDTH))
            self.wave_mixtures = nnx.Param(mixtures / (2 * _FREQUENCIES * _NUMBER_PACE))

    def __call__(self, x: jax.Array) -> jax.Array:
        starts, slopes, means, heights = self.ramps[...]
        ramps = (jnp.clip((x[..., None] - starts) * slopes, 0, 1) - means) * heights
        mixed = jnp.einsum("...cr,crw->...cw", ramps, self.ramp_mixtures[...])
        if self.has_waves:
            waves = jnp.cos(2 * np.pi * (x[..., None] * self.frequencies[...] + self.phases[...]))
            mixed += jnp.einsum("...cf,cfw->...cw", waves, self.wave_mixtures[...])
        return _NUMBER_PACE * mixed.reshape(*x.shape[:-1], -1)


class Ramps(nnx.Variable):
    """The starts, slopes, means and heights of each quantity's ramps. They never train."""


def _ramps_through(knots: np.ndarray) -> np.ndarray:
    """Return the start, slope, mean and height of the ramp between each two knots. Unused ramps are all zeros."""
    ramps = np.zeros((4, QUANTILES - 1), np.float32)
    distinct = np.unique(knots.round(_KNOT_DECIMALS))
    count = len(distinct) - 1
    if count > 1:  # A lone ramp would only repeat the number.
        starts = distinct[:-1]
        slopes = 1 / np.diff(distinct)
        means = np.clip((knots[:, None] - starts) * slopes, 0, 1).mean(axis=0)
        ramps[:, :count] = starts, slopes, means, np.full(count, count**-0.5)
    return ramps


def _knots_of(column: Column) -> list[np.ndarray]:
    """Return the quantiles of each of a column's quantities, as prepared. Where none are known, they are even."""
    knots = [np.linspace(-1, 1, QUANTILES)] * column.continuous
    if not isinstance(column, CategoryColumn) and column.quantiles:
        knots[0] = scaled(np.array(column.quantiles), column.center, column.scale)
    return knots


class CategoryEmbedding(nnx.Module):
    """Looks up a learned vector for a category, by the number that the signs from position `start` spell.

    The signs, unlike a number in one float, survive half precision. Rare and unseen categories share the number 0.
    """

    def __init__(self, start: int, count: int, *, rngs: nnx.Rngs) -> None:
        self.bits = count.bit_length()
        self.signs = Positions(jnp.arange(start, start + self.bits, dtype=jnp.int32))
        # The vectors start at zero, so that a category tells the network only what was learned about it.
        self.vectors = nnx.Embed(count + 1, _CATEGORY_WIDTH, embedding_init=nnx.initializers.zeros, rngs=rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        is_set = _take(x, self.signs) > 0
        numbers = (is_set * (1 << np.arange(self.bits, dtype=np.int32))).sum(-1)
        return self.vectors(numbers)


def _take(x: jax.Array, positions: Positions) -> jax.Array:
    return jnp.take(x, positions[...], axis=-1, mode="clip")
