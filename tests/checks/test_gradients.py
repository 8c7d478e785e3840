import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen, nnx
from helpers import blobs, quiet, warnings_before_step_1

import fitkit as fk

X, _ = blobs(8)
DATA = (X, X)
NOISE = np.random.default_rng(0).normal(size=(4, 4)).astype(np.float32)


class Two(nnx.Module):
    """Two layers and any other attributes, which `call(self, x)` may use."""

    def __init__(self, call, **attributes):
        self.first = nnx.Linear(4, 4, use_bias=False, rngs=nnx.Rngs(0))
        self.second = nnx.Linear(4, 4, use_bias=False, rngs=nnx.Rngs(1))
        self.call = call
        for name, value in attributes.items():
            setattr(self, name, value)

    def __call__(self, x):
        return self.call(self, x)


def both(m, x):
    return m.second(m.first(x))


def told(module, loss="mse", **options):
    return warnings_before_step_1(fk.compile(module, loss=loss, **options), DATA)


@jax.custom_vjp
def straight_through(x):
    return jnp.round(x)


straight_through.defvjp(lambda x: (jnp.round(x), None), lambda _, gradient: (gradient,))


def test_a_layer_that_is_never_called_is_told_before_step_1():
    with pytest.raises(fk.FitWarning, match=r"does not depend on 'second.kernel'.*trainable="):
        quiet(fk.compile(Two(lambda m, x: m.first(x)), loss="mse"), DATA).fit(1)


def test_an_output_that_was_given_no_loss_is_not_warned_of():
    assert told(Two(lambda m, x: {"a": m.first(x), "b": m.second(x)}), loss={"a": "mse"}) == []


def test_a_layer_that_is_left_out_of_training_need_not_be_called():
    assert told(Two(lambda m, x: m.first(x)), trainable="first") == []


@pytest.mark.parametrize(
    "step", [jnp.round, jnp.sign, lambda h: (h > 0) * 1.0, lambda h: nnx.one_hot(h.argmax(-1), 4), jnp.int32]
)
def test_weights_behind_an_operation_with_no_gradient_are_told(step):
    (message,) = told(Two(lambda m, x: m.second(step(m.first(x)))))
    assert message.startswith("No gradient reaches 'first.kernel',")


def test_a_loss_with_no_gradient_is_told():
    (message,) = told(Two(both), loss=lambda o, y: o.argmax(-1) != y.argmax(-1))
    assert message.startswith("No gradient reaches 'first.kernel', 'second.kernel',")


def test_a_stop_gradient_that_stops_everything_is_told():
    (message,) = told(Two(lambda m, x: jax.lax.stop_gradient(both(m, x))))
    assert message.startswith("No gradient reaches")


@pytest.mark.parametrize(
    "call",
    [
        lambda m, x: m.second(jax.lax.stop_gradient(m.first(x))),
        lambda m, x: m.second(straight_through(m.first(x))),
        lambda m, x: jax.checkpoint(lambda x: both(m, x))(x),
        lambda m, x: jax.lax.scan(lambda c, _: ((m.first(c[1]), m.second(c[0])), 0), (x, x), length=2)[0][0],
    ],
    ids=["stop_gradient", "straight through", "remat", "only through a loop's carry"],
)
def test_weights_that_train_or_are_stopped_on_purpose_are_not_warned_of(call):
    assert told(Two(call)) == []


@pytest.mark.parametrize(
    ("name", "value"), [("w", jnp.array(2.0)), ("bias", jnp.zeros(4)), ("gain", jnp.ones(4)), ("table", NOISE)]
)
def test_a_weight_that_is_a_plain_array_is_told(name, value):
    (message,) = told(Two(lambda m, x: both(m, x) * getattr(m, name).sum(), **{name: value}))
    assert message.startswith(f"The module holds {name!r} as plain arrays, which never train")


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("mean", X.mean(0)),
        ("scale", X.std(0)),
        ("mask", jnp.ones((4, 4))),
        ("pe", np.sin(np.arange(16.0)[:, None] / 10.0 ** np.arange(4))),
        ("kernel", np.outer([1.0, 2, 1], [1, 0, -1])),
        ("temperature", jnp.array(0.07)),
        ("w", nnx.Variable(NOISE)),
    ],
)
def test_a_constant_array_is_not_warned_of(name, value):
    assert told(Two(lambda m, x: both(m, x) * getattr(m, name)[...].sum(), **{name: value})) == []


def test_a_penalty_on_a_module_that_the_loss_closes_over_is_told():
    net = Two(both)
    (message,) = told(net, loss=lambda o, y: (o - y) ** 2 + abs(net.first.kernel[...]).sum())
    assert message.startswith("A function reads 'first.kernel' from outside")


def test_a_penalty_on_a_scalar_weight_that_the_loss_closes_over_is_told():
    net = Two(lambda m, x: both(m, x) * m.gain[...], gain=nnx.Param(jnp.array(1.0)))
    (message,) = told(net, loss=lambda o, y: (o - y) ** 2 + net.gain[...] ** 2)
    assert message.startswith("A function reads 'gain' from outside")


def test_a_loss_that_calls_the_module_from_outside_is_told():
    net = Two(both)
    (message,) = told(net, loss=lambda o, y: (o - net(y)) ** 2)
    assert message.startswith("A function reads 'first.kernel', 'second.kernel' from outside")


def test_a_penalty_on_linen_variables_that_the_loss_closes_over_is_told():
    variables = linen.Dense(4).init(jax.random.key(0), X)
    kernel = variables["params"]["kernel"]
    (message,) = told(linen.Dense(4), loss=lambda o, y: (o - y) ** 2 + (kernel**2).sum(), variables=variables)
    assert message.startswith("A function reads 'params.kernel' from outside")


def test_the_advice_for_a_penalty_gives_it_a_gradient():
    def forward(module, x, train):
        return module(x), jnp.full(len(x), abs(module.kernel[...]).sum())

    net = nnx.Linear(4, 4, rngs=nnx.Rngs(0))
    before = np.array(net.kernel[...])
    model = fk.compile(net, loss=lambda o, y: 0 * o[0].sum(1) + o[1], forward=forward, optimizer="sgd", lr=0.01)
    quiet(model, DATA).fit(1)
    np.testing.assert_allclose(net.kernel[...], before - 0.01 * np.sign(before), atol=1e-6)


def test_a_teacher_that_was_cloned_from_the_model_is_not_warned_of():
    net = Two(both)
    teacher = nnx.clone(net)
    assert told(net, loss=lambda o, y: (o - teacher(y)) ** 2) == []


def test_an_anchor_at_the_first_weights_is_not_warned_of():
    net = Two(both)
    anchor = net.first.kernel[...]
    assert told(net, forward=lambda m, x, train: m(x) + ((m.first.kernel[...] - anchor) ** 2).sum()) == []


def test_a_layer_that_is_made_in_the_call_is_told():
    (message,) = told(Two(lambda m, x: nnx.Linear(4, 4, rngs=nnx.Rngs(0))(both(m, x))))
    assert "makes a layer" in message


def test_a_parameter_of_integers_is_told_unless_it_is_an_index():
    (message,) = told(Two(lambda m, x: both(m, x) * m.gain[...], gain=nnx.Param(jnp.array(1))))
    assert "'gain' hold integers" in message
    assert told(Two(lambda m, x: both(m, x)[:, m.order[...]], order=nnx.Param(jnp.arange(4)))) == []


def test_a_layer_that_is_called_through_a_stored_bound_method_is_told():
    module = Two(lambda m, x: m.tied(both(m, x)))
    module.tied = module.first.__call__
    (message,) = told(module)
    assert "reads 'first.kernel' from outside" in message


def test_a_layer_that_only_a_lambda_holds_is_told():
    block = nnx.Linear(4, 4, rngs=nnx.Rngs(0))
    (message,) = told(nnx.Sequential(lambda x: x + block(x), Two(both)))
    assert "'block' only in the closure" in message


def test_a_parameter_that_arithmetic_has_turned_into_a_plain_array_is_told():
    (message,) = told(Two(lambda m, x: both(m, x) * m.gamma, gamma=nnx.Param(jnp.ones(4)) * 0.01))
    assert "'gamma' as plain arrays" in message


def test_a_single_scale_that_is_a_plain_array_is_told():
    (message,) = told(Two(lambda m, x: m.scale * both(m, x), scale=jnp.ones(())))
    assert "'scale' as plain arrays" in message


def test_a_loss_that_changes_the_module_through_a_closure_is_refused_with_the_cause():
    net = Two(both)

    def loss(outputs, targets):
        net.first.kernel[...] = outputs.sum() * NOISE
        return outputs

    with pytest.raises(ValueError, match="loss changes a module or variable that it reaches through a closure"):
        told(net, loss)


def test_a_penalty_among_the_outputs_is_silent_as_a_scalar_or_for_each_row():
    def told_with(repeated):
        def forward(m, x, train):
            return m(x), repeated(len(x), abs(m.first.kernel[...]).sum())

        return told(Two(both), lambda o, y: ((o[0] - y) ** 2).mean(1) + o[1], forward=forward)

    assert told_with(lambda count, penalty: penalty) == []
    assert told_with(jnp.full) == []
