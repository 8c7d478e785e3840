"""Prefetching reads far ahead, yet a stream goes on from the last batch that was trained on."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import Identity, hook, quiet

import fitkit as fk


def numbered():
    """Under the loss "mae", each batch's loss is its number. Like some loaders, it reuses its array."""
    x = np.zeros(2)
    for number in itertools.count():
        x[:] = number
        yield x, np.zeros(2)


def trainer_of(stream, loss="mae", **options):
    return quiet(fk.compile(Identity(), loss=loss), stream, **options)


def stop_at(step):
    return hook(step, on_interval=lambda run: run.stop())


@pytest.mark.parametrize("batches", [numbered, lambda: numbered], ids=["generator", "function"])
def test_a_fit_after_a_stop_goes_on_at_the_next_batch(batches):
    trainer = trainer_of(fk.Stream(batches(), steps_per_epoch=100))
    trainer.fit(1, callbacks=[stop_at(3)])
    trainer.fit(2)
    assert trainer.history.steps["loss"].tolist() == list(range(203))


def test_another_trainer_goes_on_at_the_next_batch():
    stream = fk.Stream(numbered(), steps_per_epoch=100)
    trainer_of(stream).fit(1, callbacks=[stop_at(3)])
    assert trainer_of(stream).fit(1).history.steps["loss"].tolist() == list(range(3, 103))


def test_a_fit_after_a_callbacks_error_goes_on_at_the_next_batch():
    trainer = trainer_of(fk.Stream(numbered(), steps_per_epoch=100), steps_per_call=2)
    with pytest.raises(ZeroDivisionError):
        trainer.fit(1, callbacks=[hook(on_steps=lambda run, steps: 1 / 0)])
    trainer.fit(1)
    assert trainer.history.steps["loss"].tolist() == list(range(trainer.state.step))


@pytest.mark.parametrize("steps_per_call", [1, 64])
@pytest.mark.parametrize("kind", ["generator", "loader that differs each time"])
def test_a_rollback_goes_on_at_the_batch_that_failed(kind, steps_per_call):
    def loss(outputs, targets):
        return outputs

    class Drifting(Identity):
        """Its weight falls by the learning rate at each step, and batch 3 is NaN once the weight is below -1."""

        def __call__(self, x):
            weight = self.weight[...]
            return x + weight - jax.lax.stop_gradient(weight) + jnp.where((x == 3) & (weight < -1), jnp.nan, 0)

    once = numbered()
    stream = fk.Stream(once if kind == "generator" else lambda: map(tuple, once), steps_per_epoch=100)
    model = fk.compile(Drifting(), loss=loss, optimizer="sgd", lr=1.0)
    with pytest.warns(fk.FitWarning, match="Going on from"):
        result = quiet(model, stream, steps_per_call=steps_per_call).fit(1, callbacks=[fk.Rollback()])
    assert result.history.steps["loss"].tolist() == pytest.approx(list(range(100)), abs=1e-4)
