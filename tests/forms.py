"""Each form of training, written twice: as fitkit takes it, and as a plain Optax loop over arrays.

The plain loop uses nothing of fitkit's but `StepKeys`, since both must draw the same random numbers.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import linen, nnx
from helpers import quiet

import fitkit as fk
from fitkit.step.pure_model import StepKeys

LR = 0.02
BATCH_SIZE = 4
ROWS = 32
STEPS = 16
SEED = 3

_generator = np.random.default_rng(0)
X = _generator.normal(size=(ROWS, 4)).astype(np.float32)
Y = X[:, :2] + 0.5 * X[:, 2:] + 1
FIRST_PARAMS = {
    "body": {"kernel": _generator.normal(0, 0.5, (4, 8)).astype(np.float32)},
    "head": {"kernel": _generator.normal(0, 0.5, (8, 2)).astype(np.float32), "bias": np.zeros(2, np.float32)},
}


def nan_if_large(values):
    """Zeros, until a learning rate that is far too high has blown the weights up."""
    return 0 * jnp.log(50 - jnp.abs(values))


def noise_from(key):
    """A number for each row, read from the key itself, since a real draw is slow to compile."""
    return jnp.sin(jax.random.key_data(key)[0] % 1000 + jnp.arange(BATCH_SIZE, dtype=jnp.uint32)[:, None]) / 2


class Dense(nnx.Module):
    def __init__(self):
        self.body = nnx.Linear(4, 8, use_bias=False, rngs=nnx.Rngs(0))
        self.head = nnx.Linear(8, 2, rngs=nnx.Rngs(0))
        nnx.update(self, jax.tree.map(jnp.asarray, FIRST_PARAMS))

    def __call__(self, x):
        return self.head(jnp.tanh(self.body(x)))


def plain_dense(params, x, dot):
    """Return the outputs and the hidden layer."""
    hidden = jnp.tanh(dot(x, params["body"]["kernel"]))
    return dot(hidden, params["head"]["kernel"]) + params["head"]["bias"], hidden


class PlainBatch(NamedTuple):
    x: jax.Array
    y: jax.Array
    step: int
    noise: jax.Array | None
    dot: Callable | None = None


class PlainPhase(NamedTuple):
    """`loss(params, statistics, batch)` returns the loss's sum, its weight and the new statistics."""

    loss: Callable
    optimizer: Callable
    layers: tuple[str, ...] = ("body", "head")
    repeat: int = 1


class Form(NamedTuple):
    """A form of training.

    Attributes:
        compile: Returns a new model, given further arguments of `fk.compile`.
        phases: The same for the plain loop.
        blamed: How the diagnosis of a NaN names the function that has `nan_if_large` in it.
        draws: Whether it uses `batch.key`.
        counts_steps: Whether its fits are given `steps`, and not `epochs`.
        statistics: The running statistics of the plain loop at the start.
        data: The training set.
        arrays: The inputs and the targets of the plain loop.
    """

    compile: Callable
    phases: tuple[PlainPhase, ...]
    blamed: str
    draws: bool = False
    counts_steps: bool = False
    statistics: dict | None = None
    data: fk.Dataset = fk.Dataset(X, Y)
    arrays: tuple = (X, Y)


# An objective that draws noise, follows the step, and weighs its values with a mask.


def denoise(module, batch):
    outputs = module(batch.x + noise_from(batch.key) / (2 + batch.step))
    barrier = nan_if_large(outputs)
    return fk.losses.Weighted((outputs - batch.y) ** 2 + barrier, batch.y > 0.3), {"barrier": barrier}


def plain_denoise(params, statistics, batch):
    outputs, _ = plain_dense(params, batch.x + batch.noise / (2 + batch.step), batch.dot)
    mask = batch.y > 0.3
    return (mask * (outputs - batch.y) ** 2).sum(), mask.sum(), statistics


# A loss with penalties on the weights, the outputs and a sown value, in Linen.


class Sower(linen.Module):
    @linen.compact
    def __call__(self, x):
        hidden = jnp.tanh(linen.Dense(8, use_bias=False, name="body")(x))
        self.sow("losses", "activity", (hidden**2).mean())
        return linen.Dense(2, name="head")(hidden)


PENALTIES = {
    "l1": lambda module, batch: 0.02 * jnp.abs(module.params["head"]["kernel"][...]).sum(),
    "activity": lambda module, batch: jnp.minimum(1, batch.step / 4) * sum(batch.sown["activity"]),
    "barrier": lambda module, batch: nan_if_large(batch.outputs).mean(),
}


def plain_penalised(params, statistics, batch):
    outputs, hidden = plain_dense(params, batch.x, batch.dot)
    l1 = 0.02 * jnp.abs(params["head"]["kernel"]).sum()
    activity = jnp.minimum(1, batch.step / 4) * (hidden**2).mean()
    return ((outputs - batch.y) ** 2).mean() + l1 + activity, 1, statistics


# Two phases with a BatchNorm, different optimizers and different learning rates. The first one repeats.


class Normalized(Dense):
    def __init__(self):
        super().__init__()
        self.norm = nnx.BatchNorm(8, momentum=0.5, use_bias=False, use_scale=False, rngs=nnx.Rngs(0))

    def __call__(self, x):
        return self.head(jnp.tanh(self.norm(self.body(x))))


def noisy_error(module, batch):
    return (module(batch.x) - batch.y - noise_from(batch.key)) ** 2


def smooth_error(module, batch):
    outputs = module(batch.x)
    return jnp.sqrt(1 + (outputs - batch.y) ** 2) + nan_if_large(outputs)


def with_momentum(lr):
    return optax.sgd(lr, momentum=0.5)


PHASES = {
    "features": fk.Phase(noisy_error, trainable="body", optimizer=with_momentum, lr=LR, grad_clip=1.0, repeat=2),
    "readout": fk.Phase(smooth_error, trainable="head", optimizer="adam", lr=2 * LR),
}


def plain_normalized(params, statistics, batch):
    hidden = batch.dot(batch.x, params["body"]["kernel"])
    own = {"mean": hidden.mean(0), "var": hidden.var(0)}
    hidden = jnp.tanh((hidden - own["mean"]) / jnp.sqrt(own["var"] + 1e-5))
    outputs = batch.dot(hidden, params["head"]["kernel"]) + params["head"]["bias"]
    return outputs, jax.tree.map(lambda old, new: (old + new) / 2, statistics, own)


def plain_noisy_error(params, statistics, batch):
    outputs, statistics = plain_normalized(params, statistics, batch)
    return ((outputs - batch.y - batch.noise) ** 2).mean(), 1, statistics


def plain_smooth_error(params, statistics, batch):
    outputs, statistics = plain_normalized(params, statistics, batch)
    return jnp.sqrt(1 + (outputs - batch.y) ** 2).mean(), 1, statistics


# A loss alone, in a fit that is counted in steps.


def squared_error(outputs, targets):
    return (outputs - targets) ** 2 + nan_if_large(outputs)


def plain_squared_error(params, statistics, batch):
    outputs, _ = plain_dense(params, batch.x, batch.dot)
    return ((outputs - batch.y) ** 2).mean(), 1, statistics


# Rows of different lengths, with a target for each position. The plain loop pads them with NaN as a mark.

LENGTHS = np.tile([3, 1, 2, 1, 3, 3, 2, 3], ROWS // 8)
SEQUENCES = [np.roll(X, -row, 0)[:length] for row, length in enumerate(LENGTHS)]
SEQUENCE_TARGETS = [np.roll(Y, -row, 0)[:length] for row, length in enumerate(LENGTHS)]


def padded(rows, value):
    return np.stack([np.pad(row, [(0, max(LENGTHS) - len(row)), (0, 0)], constant_values=value) for row in rows])


def plain_by_position(params, statistics, batch):
    outputs, _ = plain_dense(params, batch.x, batch.dot)
    is_real = ~jnp.isnan(batch.y)
    return (is_real * (outputs - jnp.nan_to_num(batch.y)) ** 2).sum(), is_real.sum(), statistics


def compiler_of(build, **arguments):
    return lambda **options: fk.compile(build(), **arguments, **options)


ADAM = {"optimizer": "adam", "lr": LR}
FORMS = {
    "objective": Form(
        compiler_of(Dense, objective=denoise, **ADAM),
        (PlainPhase(plain_denoise, optax.adam),),
        "the objective denoise itself made it. Not finite among its terms: 'barrier'",
        draws=True,
    ),
    "penalties": Form(
        compiler_of(Sower, loss="mse", penalties=PENALTIES, variables={"params": FIRST_PARAMS}, **ADAM),
        (PlainPhase(plain_penalised, optax.adam),),
        "the penalty 'barrier' itself made it",
    ),
    "phases": Form(
        compiler_of(Normalized, phases=PHASES),
        (
            PlainPhase(
                plain_noisy_error, lambda lr: optax.chain(optax.clip_by_global_norm(1), with_momentum(lr)), ("body",), 2
            ),
            PlainPhase(plain_smooth_error, lambda lr: optax.adam(2 * lr), ("head",)),
        ),
        "It began in the phase 'readout'",
        draws=True,
        statistics={"mean": np.zeros(8, np.float32), "var": np.ones(8, np.float32)},
    ),
    "steps": Form(
        compiler_of(Dense, loss=squared_error, **ADAM),
        (PlainPhase(plain_squared_error, optax.adam),),
        "the loss itself made it",
        counts_steps=True,
    ),
    "ragged": Form(
        compiler_of(Dense, loss=squared_error, **ADAM),
        (PlainPhase(plain_by_position, optax.adam),),
        "the loss itself made it",
        data=fk.Dataset(SEQUENCES, SEQUENCE_TARGETS),
        arrays=(padded(SEQUENCES, 0), padded(SEQUENCE_TARGETS, np.nan)),
    ),
}


class Outcome(NamedTuple):
    """The loss of each step, and the arrays that the model has at the end."""

    losses: np.ndarray
    arrays: dict


def trainer_for(form, compiled=None, valid=None, **options):
    model = form.compile(**(compiled or {}))
    return quiet(model, form.data, valid, batch_size=BATCH_SIZE, shuffle=False, seed=SEED, **options)


def train(form, trainer, **options):
    """Take `STEPS` steps. A form that counts steps takes them in two fits, which meet within an epoch."""
    if form.counts_steps:
        trainer.fit(steps=STEPS - 3, **options)
        trainer.fit(steps=3, callbacks=options.get("callbacks", ()))
    else:
        trainer.fit(STEPS * BATCH_SIZE * trainer.model.config.accumulate // ROWS, **options)
    return outcome_of(trainer)


def outcome_of(trainer):
    module = trainer.model.module
    arrays = nnx.to_pure_dict(nnx.state(module)) if isinstance(module, Dense) else trainer.model.variables["params"]
    return Outcome(np.array(trainer.history.steps["loss"]), jax.tree.map(np.array, arrays))


@jax.jit
def plain_noise(keys):
    return noise_from(keys.for_function(0))


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def plain_gradients(loss, layers, precision, params, statistics, batch, factor):
    """Return the gradients of `factor` times one microbatch's summed loss, and what `loss` returned."""

    def dot(first, second):
        return (first.astype(precision) @ second.astype(precision)).astype(jnp.float32)

    def scaled_loss(trained):
        total, weight, new_statistics = loss(params | trained, statistics, batch._replace(dot=dot))
        return factor * total, (total, weight, new_statistics)

    return jax.grad(scaled_loss, has_aux=True)({name: params[name] for name in layers})


def plain_turn(phase, precision, params, statistics, batches, scale):
    """Return the mean loss of some microbatches, its gradients, and the statistics after them."""
    differentiate = functools.partial(plain_gradients, phase.loss, phase.layers, precision, params)
    weight = sum(float(differentiate(statistics, batch, 1.0)[1][1]) for batch in batches)
    loss = 0
    parts = []
    for batch in batches:
        grads, (total, _, statistics) = jax.device_get(differentiate(statistics, batch, scale / weight))
        loss += total / weight
        parts.append(grads)
    return loss, jax.tree.map(lambda *grads: np.sum(grads, 0) / scale, *parts), statistics


@functools.partial(jax.jit, static_argnums=0)
def plain_update(optimizer, lr, grads, state, params):
    trained = {name: params[name] for name in grads}
    updates, state = optimizer(lr).update(grads, state, trained)
    return params | optax.apply_updates(trained, updates), state


def plain_batches(form, step, turn, accumulate):
    for number in range(accumulate):
        first = (step * accumulate + number) * BATCH_SIZE % ROWS
        keys = StepKeys(np.uint32(SEED), np.uint32(step))
        keys = keys.for_turn(turn) if len(form.phases) > 1 else keys
        keys = keys.for_microbatch(number) if accumulate > 1 else keys
        x, y = (array[first : first + BATCH_SIZE] for array in form.arrays)
        yield PlainBatch(x, y, step, plain_noise(keys) if form.draws else None)


def plain_loop(form, rates=(LR,) * STEPS, accumulate=1, precision="float32", ema=None, undone=None):
    """Take a step at each learning rate. The step with the index `undone` reports its loss, and changes nothing."""
    params = FIRST_PARAMS
    statistics = form.statistics
    states = [phase.optimizer(LR).init({name: params[name] for name in phase.layers}) for phase in form.phases]
    scale = 2.0**15 if precision == "float16" else 1.0
    losses = np.zeros(len(rates))
    visited = []
    for step, lr in enumerate(map(float, rates)):
        before = params, statistics, list(states)
        overflowed = False
        for number, phase in enumerate(form.phases):
            for repetition in range(phase.repeat):
                batches = list(plain_batches(form, step, number + len(form.phases) * repetition, accumulate))
                with np.errstate(invalid="ignore"):
                    loss, grads, statistics = plain_turn(phase, precision, params, statistics, batches, scale)
                losses[step] += loss / phase.repeat
                overflowed = overflowed or not all(np.isfinite(grad).all() for grad in jax.tree.leaves(grads))
                if not overflowed:
                    updated = plain_update(phase.optimizer, lr, grads, states[number], params)
                    params, states[number] = jax.device_get(updated)
        if overflowed or step == undone:
            params, statistics, states = before
        else:
            visited.append(params)
        if overflowed:
            scale /= 2
    if ema:
        shares = ema ** np.arange(len(visited))[::-1]
        params = jax.tree.map(lambda *values: np.average(values, 0, shares), *visited)
    return Outcome(losses, params | ({"norm": statistics} if statistics else {}))


def assert_close(found, expected, tolerance=1e-4):
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, rtol=tolerance, atol=tolerance), found, expected)


def assert_same_bits(found, expected):
    jax.tree.map(np.testing.assert_array_equal, found, expected)
