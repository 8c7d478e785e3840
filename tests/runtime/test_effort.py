"""Which programs XLA is asked to optimize. These tests ignore the flags that make the other tests compile quickly."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import Net, blobs, quiet, same_bits, weights_of

import fitkit as fk
from fitkit.runtime.effort import effort_options

LEVEL = "xla_backend_optimization_level"


@pytest.fixture(autouse=True)
def no_flags(monkeypatch):
    jax.devices()  # XLA reads its flags once, and must have done so for the tests that follow.
    monkeypatch.setenv("XLA_FLAGS", "")


def level_for(function, size, *, runs_rarely):
    jaxpr = jax.make_jaxpr(function)(jax.ShapeDtypeStruct((size,), np.float32)).jaxpr
    return effort_options(jaxpr, runs_rarely=runs_rarely).get(LEVEL)


def test_only_a_rare_program_with_small_arrays_is_left_unoptimized():
    assert level_for(jnp.sin, 1000, runs_rarely=True) == 0
    assert level_for(jnp.sin, 1000, runs_rarely=False) == 1
    assert level_for(jnp.sin, 10**7, runs_rarely=True) is None


def test_small_arrays_in_a_long_scan_count_as_large():
    def repeated(x):
        return jax.lax.scan(lambda carry, _: (jnp.sin(carry), None), x, length=10_000)[0]

    assert level_for(repeated, 1000, runs_rarely=True) is None


def test_a_step_with_a_depthwise_convolution_is_fully_optimized():
    def depthwise(x):
        return jax.lax.conv_general_dilated(
            x.reshape(1, 4, 10), jnp.ones((4, 1, 3)), (1,), "SAME", feature_group_count=4
        )

    assert level_for(depthwise, 40, runs_rarely=False) is None


def test_the_users_own_level_is_not_overridden(monkeypatch):
    monkeypatch.setenv("XLA_FLAGS", f"--{LEVEL}=3")
    assert level_for(jnp.sin, 1000, runs_rarely=True) is None
    assert level_for(jnp.sin, 1000, runs_rarely=False) is None


def test_with_an_unoptimized_last_batch_two_fits_are_bit_for_bit_one():
    def trained(*epochs, steps_per_call):
        net = Net(0.0)
        model = fk.compile(net, loss="cross_entropy", lr=1e-2)
        trainer = quiet(model, blobs(83), blobs(11, seed=1), batch_size=8, steps_per_call=steps_per_call)
        results = [trainer.fit(count) for count in epochs]
        return weights_of(net), results[-1].history["val_loss"][-1]

    weights, loss = trained(2, steps_per_call=8)
    other_weights, other_loss = trained(1, 1, steps_per_call=1)
    assert same_bits(weights, other_weights)
    assert loss == other_loss
