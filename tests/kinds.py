"""One small network in each kind of model, for tests/adapters/test_kinds.py.

The network is `body` (4 to 8, no bias), `norm` (a BatchNorm with momentum 0.5), tanh, dropout and `head` (8 to 3).
Nothing in a description but `compile` uses fitkit.
"""

import equinox as eqx
import jax
import jax.numpy as jnp
import keras
import numpy as np
import optax
from flax import linen, nnx

import fitkit as fk

MOMENTUM = 0.5


def cross_entropy(logits, y):
    return optax.softmax_cross_entropy_with_integer_labels(logits, y)


class Kind:
    """What the shared tests need to know of a library."""

    # Whether fitkit can tell the layers apart, and so knows which is a BatchNorm.
    has_layers = True

    def compile(self, dropout=0.0, **options):
        """Return the compiled network. It has the same weights every time."""
        raise NotImplementedError

    def plain_loop(self, optimizer, batches, x):
        """Train the network in the library's own way. Return each batch's loss, and then the outputs for `x`."""
        raise NotImplementedError

    def own_outputs(self, model, x):
        """Return what the user's model gives in evaluation mode, called as its library would."""
        raise NotImplementedError

    def logits(self, module, batch):
        """Call the module from within an objective."""
        return module(batch.x)

    def head_kernel(self, module):
        """Return the head's matrix, from `model.module` or from within a penalty."""
        raise NotImplementedError


def optax_loop(loss_of, params, state, optimizer, batches):
    """Minimise `loss_of(params, state, x, y) -> (loss, state)`. Return the losses, the parameters and the state."""

    @jax.jit
    def step(params, state, optimizer_state, x, y):
        (loss, state), gradients = jax.value_and_grad(loss_of, has_aux=True)(params, state, x, y)
        updates, optimizer_state = optimizer.update(gradients, optimizer_state, params)
        return optax.apply_updates(params, updates), state, optimizer_state, loss

    losses = []
    optimizer_state = optimizer.init(params)
    for x, y in batches:
        params, state, optimizer_state, loss = step(params, state, optimizer_state, x, y)
        losses.append(loss)
    return losses, params, state


class InNnx(nnx.Module):
    def __init__(self, dropout=0.0):
        rngs = nnx.Rngs(0)
        self.body = nnx.Linear(4, 8, use_bias=False, rngs=rngs)
        self.norm = nnx.BatchNorm(8, momentum=MOMENTUM, rngs=rngs)
        self.dropout = nnx.Dropout(dropout, rngs=rngs)
        self.head = nnx.Linear(8, 3, rngs=rngs)

    def __call__(self, x):
        return self.head(self.dropout(jnp.tanh(self.norm(self.body(x)))))


class Nnx(Kind):
    def compile(self, dropout=0.0, **options):
        return fk.compile(InNnx(dropout), **options)

    def plain_loop(self, optimizer, batches, x):
        @nnx.jit
        def step(module, optimizer, x, y):
            loss, gradients = nnx.value_and_grad(lambda module: cross_entropy(module(x), y).mean())(module)
            optimizer.update(module, gradients)
            return loss

        module = InNnx()
        optimizer = nnx.Optimizer(module, optimizer, wrt=nnx.Param)
        losses = [step(module, optimizer, *batch) for batch in batches]
        module.eval()
        return losses, module(x)

    def own_outputs(self, model, x):
        module = nnx.clone(model.module)
        module.eval()
        return module(x)

    def head_kernel(self, module):
        return module.head.kernel[...]


class InLinen(linen.Module):
    rate: float = 0.0

    @linen.compact
    def __call__(self, x, train):
        x = linen.Dense(8, use_bias=False, name="body")(x)
        x = linen.BatchNorm(use_running_average=not train, momentum=MOMENTUM, name="norm")(x)
        return linen.Dense(3, name="head")(linen.Dropout(self.rate, deterministic=not train)(jnp.tanh(x)))


class Linen(Kind):
    def variables(self):
        return InLinen().init(jax.random.key(0), np.zeros((1, 4), np.float32), train=False)

    def compile(self, dropout=0.0, **options):
        return fk.compile(InLinen(dropout), variables=self.variables(), **options)

    def plain_loop(self, optimizer, batches, x):
        def loss_of(params, state, x, y):
            logits, state = InLinen().apply({"params": params, **state}, x, train=True, mutable=["batch_stats"])
            return cross_entropy(logits, y).mean(), state

        state = self.variables()
        losses, params, state = optax_loop(loss_of, state.pop("params"), state, optimizer, batches)
        return losses, InLinen().apply({"params": params, **state}, x, train=False)

    def own_outputs(self, model, x):
        return InLinen().apply(model.variables, x, train=False)

    def head_kernel(self, module):
        return module.get_variables()["params"]["head"]["kernel"]


class InEquinox(eqx.Module):
    body: eqx.nn.Linear
    norm: eqx.nn.BatchNorm
    dropout: eqx.nn.Dropout
    head: eqx.nn.Linear

    def __init__(self, dropout=0.0, mode="batch", axis_name="rows"):
        self.body = eqx.nn.Linear(4, 8, use_bias=False, key=jax.random.key(0))
        self.norm = eqx.nn.BatchNorm(8, axis_name, momentum=MOMENTUM, mode=mode)
        self.dropout = eqx.nn.Dropout(dropout)
        self.head = eqx.nn.Linear(8, 3, key=jax.random.key(1))

    def __call__(self, x, state, key=None):
        x, state = self.norm(self.body(x), state)
        return self.head(self.dropout(jnp.tanh(x), key=key)), state


def over_rows(module, x, state, keys=None):
    return jax.vmap(module, in_axes=(0, None, 0), out_axes=(0, None), axis_name="rows")(x, state, keys)


class Equinox(Kind):
    def compile(self, dropout=0.0, **options):
        module, state = eqx.nn.make_with_state(InEquinox)(dropout)
        return fk.compile(module, variables=state, **options)

    def plain_loop(self, optimizer, batches, x):
        def loss_of(params, state, x, y):
            logits, state = over_rows(eqx.combine(params, static), x, state)
            return cross_entropy(logits, y).mean(), state

        module, state = eqx.nn.make_with_state(InEquinox)()
        params, static = eqx.partition(module, eqx.is_inexact_array)
        losses, params, state = optax_loop(loss_of, params, state, optimizer, batches)
        return losses, over_rows(eqx.nn.inference_mode(eqx.combine(params, static)), x, state)[0]

    def own_outputs(self, model, x):
        assert type(model.module) is InEquinox
        return over_rows(eqx.nn.inference_mode(model.module), x, model.variables)[0]

    def logits(self, module, batch):
        logits, module.state = over_rows(module, batch.x, module.state, jax.random.split(batch.key, len(batch.x)))
        return logits

    def head_kernel(self, module):
        return module.head.weight


def network(dropout):
    def apply(params, state, x, train, key=None):
        x = x @ params["body"]["w"]
        statistics = {"mean": x.mean(0), "var": x.var(0)} if train else state["norm"]
        x = (x - statistics["mean"]) / jnp.sqrt(statistics["var"] + 1e-5)
        x = jnp.tanh(x * params["norm"]["scale"] + params["norm"]["bias"])
        if train and dropout:
            x = x * jax.random.bernoulli(key, 1 - dropout, x.shape) / (1 - dropout)
        moved = jax.tree.map(lambda old, new: MOMENTUM * old + (1 - MOMENTUM) * new, state["norm"], statistics)
        return x @ params["head"]["w"] + params["head"]["bias"], {"norm": moved}

    return apply


class Functional(Kind):
    has_layers = False

    def arrays(self):
        normal = np.random.default_rng(0).normal
        params = {
            "body": {"w": normal(0, 0.5, (4, 8))},
            "norm": {"scale": np.ones(8), "bias": np.zeros(8)},
            "head": {"w": normal(0, 0.3, (8, 3)), "bias": np.zeros(3)},
        }
        return jax.tree.map(jnp.asarray, (params, {"norm": {"mean": np.zeros(8), "var": np.ones(8)}}))

    def compile(self, dropout=0.0, **options):
        return fk.compile(fk.Functional(network(dropout), *self.arrays()), **options)

    def plain_loop(self, optimizer, batches, x):
        def loss_of(params, state, x, y):
            logits, state = network(0)(params, state, x, train=True)
            return cross_entropy(logits, y).mean(), state

        losses, params, state = optax_loop(loss_of, *self.arrays(), optimizer, batches)
        return losses, network(0)(params, state, x, train=False)[0]

    def own_outputs(self, model, x):
        return network(0)(model.module.params, model.module.state, x, train=False)[0]

    def head_kernel(self, module):
        return module.params["head"]["w"]


def in_keras(dropout=0.0):
    layers = [
        keras.layers.Dense(8, use_bias=False, kernel_initializer=keras.initializers.LecunNormal(0), name="body"),
        keras.layers.BatchNormalization(momentum=MOMENTUM, name="norm"),
        keras.layers.Activation("tanh"),
        keras.layers.Dropout(dropout),
        keras.layers.Dense(3, kernel_initializer=keras.initializers.LecunNormal(1), name="head"),
    ]
    return keras.Sequential([keras.Input((4,)), *layers])


class Keras(Kind):
    def compile(self, dropout=0.0, **options):
        return fk.compile(in_keras(dropout), **options)

    def plain_loop(self, optimizer, batches, x):
        def loss_of(params, state, x, y):
            logits, state = net.stateless_call(params, state, x, training=True)
            return cross_entropy(logits, y).mean(), state

        net = in_keras()
        params = [variable.value for variable in net.trainable_variables]
        state = [variable.value for variable in net.non_trainable_variables]
        losses, params, state = optax_loop(loss_of, params, state, optimizer, batches)
        return losses, net.stateless_call(params, state, x, training=False)[0]

    def own_outputs(self, model, x):
        return model.module(x)

    def head_kernel(self, module):
        return module.get_layer("head").kernel.value


KINDS = {"nnx": Nnx(), "linen": Linen(), "equinox": Equinox(), "functional": Functional(), "keras": Keras()}
