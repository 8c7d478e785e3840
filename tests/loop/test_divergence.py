"""What the error about a loss that is not finite tells, and how `Rollback` recovers from one."""

from types import SimpleNamespace

import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from helpers import hook, quiet, same_bits, weights_of

import fitkit as fk


class Root(nnx.Module):
    def __init__(self):
        self.scale = nnx.Param(jnp.ones(()))

    def __call__(self, x):
        return jnp.sqrt(self.scale[...] * x)


@pytest.mark.parametrize(("accumulate", "clip"), [(1, 0), (2, 1)])
@pytest.mark.parametrize(
    ("value", "finding"), [(-1, "first output .* layers.0 .Root."), (0, "gradient .* layers.0.scale")]
)
def test_the_error_says_where_the_loss_stopped_being_finite(value, finding, accumulate, clip):
    x = np.ones((12, 1))
    x[7] = value
    net = nnx.Sequential(Root(), nnx.Linear(1, 1, rngs=nnx.Rngs(0)))
    trainer = quiet(
        fk.compile(net, loss="mse", lr=0.01, accumulate=accumulate, grad_clip=clip),
        (x, x),
        batch_size=4 // accumulate,
        shuffle=False,
    )
    with pytest.raises(fk.NonFiniteLossError, match=f"step 2.*rate 0.01.*rows 4, 5, 6, 7.*{finding}") as caught:
        trainer.fit(1)
    error = caught.value
    assert (error.step, error.lr, error.rows, error.layer) == (2, 0.01, [4, 5, 6, 7], "layers.0")
    assert trainer.state.step == (1 if value or clip else 0)
    assert all(np.isfinite(array).all() for array in weights_of(net))


def exploding(is_stream=False, **options):
    """Each step multiplies the error by 1 - 2 * rate."""
    x = np.ones((40, 1))
    data = fk.Stream([(x[:1], 3 * x[:1] + n / 100) for n in range(40)]) if is_stream else (x, 3 * x)
    model = fk.compile(nnx.Linear(1, 1, use_bias=False, rngs=nnx.Rngs(0)), loss="mse", optimizer="sgd", lr=8)
    return quiet(model, data, batch_size=1, **options)


@pytest.fixture(scope="module", params=[False, True], ids=["arrays", "stream"])
def rolled_back(request):
    """A fit of one step per call that `Rollback` saved, with its warnings."""
    trainer = exploding(request.param, steps_per_call=1)
    with pytest.warns(fk.FitWarning, match="Going on from the weights of step 0") as caught:
        history = trainer.fit(3, callbacks=[fk.Rollback()]).history
    return SimpleNamespace(is_stream=request.param, module=trainer.model.module, history=history, warnings=caught)


def test_rollback_lowers_the_learning_rate_until_the_fit_converges(rolled_back):
    history = rolled_back.history
    assert (len(rolled_back.warnings), history["lr"][-1], len(history.steps["loss"])) == (2, 0.5, 120)
    assert history.steps["loss"][-1] < 1e-3


@pytest.mark.filterwarnings("ignore:.*Going on from")
def test_rollback_does_not_depend_on_steps_per_call(rolled_back):
    trainer = exploding(rolled_back.is_stream, steps_per_call=64)
    assert trainer.fit(3, callbacks=[fk.Rollback()]).history == rolled_back.history


@pytest.mark.filterwarnings("ignore:.*Going on from")
def test_rollback_takes_the_same_path_across_a_resume(rolled_back, tmp_path):
    for more in ([hook(25, on_interval=lambda run: run.stop())], []):
        resumed = exploding(rolled_back.is_stream, directory=tmp_path, if_exists="resume")
        resumed.fit(3, callbacks=[fk.Rollback(), *more])
    assert resumed.history == rolled_back.history
    assert same_bits(weights_of(resumed.model.module), weights_of(rolled_back.module))


def test_rollback_does_not_trust_weights_that_the_last_step_blew_up():
    with pytest.warns(fk.FitWarning, match="weights of step 40,"):
        result = exploding(is_stream=True).fit(
            3, lr=lambda step: 1e25 if step == 79 else 0.1, callbacks=[fk.Rollback()]
        )
    assert result.history["loss"][-1] < 0.1


def test_rollback_gives_up():
    with pytest.warns(fk.FitWarning), pytest.raises(fk.NonFiniteLossError, match="gone back 2 times"):
        exploding().fit(9, callbacks=[fk.Rollback(0.9, 2)])


class Lookup(nnx.Module):
    """A row whose value is 0 gives its entry a NaN gradient, while its loss is finite."""

    def __init__(self):
        self.table = nnx.Param(jnp.ones(2))

    def __call__(self, x):
        return jnp.sqrt(self.table[...][x[:, 0].astype(int)] * x[:, 1])


@pytest.mark.filterwarnings("ignore:.*Going on from")
@pytest.mark.parametrize("entries", [[0, 0, 0, 0, 0, 0], [0, 0, 1, 0, 0, 1]], ids=["next step", "later step"])
def test_a_save_does_not_change_the_rollback_from_a_nan_gradient(entries, tmp_path):
    def history(*callbacks, **options):
        data = np.stack([entries, [1.0, 4, 0, 9, 16, 25]], 1), np.zeros(6)
        trainer = quiet(fk.compile(Lookup(), loss="mse", optimizer="sgd"), data, batch_size=1, shuffle=False, **options)
        return trainer.fit(1, callbacks=[fk.Rollback(), *callbacks]).history

    assert history(fk.Checkpoint(3), directory=tmp_path) == history()
    if not any(entries):  # A hook must get finite weights, so it does set the rollback off.
        assert history(hook(3, on_interval=lambda run: None)) == history()


@pytest.mark.parametrize("name", ["x", "y"])
def test_allowed_nan_that_the_model_does_not_handle_is_named_as_the_cause(name):
    arrays = {"x": np.ones((2, 1)), "y": np.ones((2, 1))}
    arrays[name][1] = np.nan
    trainer = quiet(fk.compile(nnx.Linear(1, 1, rngs=nnx.Rngs(0)), loss="mse"), fk.Dataset(**arrays, allow_nan=True))
    with pytest.raises(fk.NonFiniteLossError, match=f"{name}'? has NaN.*allow_nan=True only lets") as caught:
        trainer.fit(1)
    assert "Lower the" not in str(caught.value)
