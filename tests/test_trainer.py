import json
import math

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from helpers import Identity, Net, blobs, hook, level_trainer, mean_output, net_trainer, quiet, same_bits, weights_of

import fitkit as fk


@pytest.mark.parametrize("one_cycle", [False, True])
def test_a_plain_nnx_loop_reaches_the_same_weights(one_cycle):
    x, y = blobs(22)
    weights = np.linspace(0.5, 2, 22)
    net, reference = Net(), Net()
    model = fk.compile(net, loss="cross_entropy", lr=0.01, weight_decay=0.1, grad_clip=0.5)
    trainer = quiet(model, fk.Dataset(x, y, weights=weights), batch_size=8, shuffle=False)
    history = (trainer.fit_one_cycle(4) if one_cycle else trainer.fit(4)).history

    def cycle(start, peak, end):
        def half(a, b, share):
            return a + (b - a) * (1 - jnp.cos(jnp.pi * share)) / 2

        return lambda step: jnp.where(step < 3, half(start, peak, step / 3), half(peak, end, (step - 3) / 9))

    lr, b1 = (cycle(0.01 / 25, 0.01, 1e-7), cycle(0.95, 0.85, 0.95)) if one_cycle else (0.01, 0.9)
    adamw = optax.inject_hyperparams(optax.adamw, static_args="mask")(
        lr, b1, weight_decay=0.1, mask=lambda params: jax.tree.map(lambda p: p.ndim > 1, params)
    )
    optimizer = nnx.Optimizer(reference, optax.chain(optax.clip_by_global_norm(0.5), adamw), wrt=nnx.Param)

    @nnx.jit
    def step(net, optimizer, x, y, w):
        def objective(net):
            return jnp.average(optax.softmax_cross_entropy_with_integer_labels(net(x), y), weights=w)

        loss, grads = nnx.value_and_grad(objective)(net)
        optimizer.update(net, grads)
        return loss

    batches = [slice(start, start + 8) for start in (0, 8, 16)] * 4
    losses = [step(reference, optimizer, x[rows], y[rows], weights[rows]) for rows in batches]
    np.testing.assert_allclose(history.steps["loss"], losses, rtol=1e-4)
    for ours, theirs in zip(weights_of(net), weights_of(reference), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=2e-5)


def test_steps_per_call_and_split_fits_change_no_bit():
    whole = net_trainer(dropout=0.3)
    whole.fit(3)
    for steps_per_call in (1, 2, 5, 10_000):
        trainer = net_trainer(dropout=0.3, steps_per_call=steps_per_call)
        trainer.fit(1)
        trainer.fit(2)
        assert same_bits(weights_of(trainer.model.module), weights_of(whole.model.module))
        assert trainer.state == whole.state


def rows_seen(**options):
    model = fk.compile(Identity(), loss=mean_output)
    history = quiet(model, (np.arange(12.0), np.zeros(12)), batch_size=1, **options).fit(2).history
    return history.steps["loss"].reshape(2, 12).tolist()


def test_every_row_is_seen_once_an_epoch_in_a_seeded_order():
    first, second = rows_seen(seed=1)
    assert sorted(first) == sorted(second) == list(range(12))
    assert first != second
    assert rows_seen(seed=1) == [first, second] != rows_seen(seed=2)
    assert rows_seen(shuffle=False) == [list(range(12))] * 2


@pytest.mark.parametrize(
    ("rows", "size", "drop_last", "steps"), [(3, 8, False, 1), (5, 4, False, 1), (7, 4, False, 2), (7, 4, True, 1)]
)
def test_steps_in_an_epoch(rows, size, drop_last, steps):
    trainer = level_trainer(rows, batch_size=size, drop_last=drop_last)
    trainer.fit(1)
    assert trainer.state.step == -trainer.model.module.weight[...] == steps


def test_the_last_batch_is_not_padded():
    norm = nnx.BatchNorm(1, momentum=0.9, rngs=nnx.Rngs(0))
    x = np.array([[-1.0], [1], [-1], [1], [4], [8]])
    quiet(fk.compile(norm, loss="mse"), (x, x), batch_size=4, shuffle=False).fit(1)
    assert norm.mean[0] == pytest.approx(0.6)


def test_counters_carry_on_and_each_result_has_its_own_history():
    trainer = net_trainer()
    assert (trainer.state.epoch, trainer.state.step, trainer.state.best_valid_loss) == (0, 0, math.inf)
    trainer.fit(2)
    trainer.batch_size = 25

    def confidence(outputs, targets):
        return jax.nn.softmax(outputs).max(-1)

    result = trainer.add_metric(confidence).fit(1)
    assert (trainer.state.epoch, trainer.state.step, result.history.epochs) == (3, 2 * 7 + 2, [3])
    assert (result.stop_reason, result.best_epoch) == (None, 3)
    assert trainer.state.best_valid_loss == min(trainer.history["val_loss"])
    assert np.isnan(trainer.history["val_confidence"]).tolist() == [True, True, False]
    assert trainer.evaluate()["loss"] == result.history["val_loss"][0]
    assert "confidence" not in trainer.model.config.metrics


def test_state_and_config_go_to_strict_json_and_back():
    trainer = net_trainer()
    for _ in range(2):
        text = trainer.state.to_json()
        json.loads(text, parse_constant=pytest.fail)
        assert fk.TrainerState.from_json(text) == trainer.state
        trainer.fit(1)
    config = trainer.model.config
    assert (
        fk.Config.from_json(config.to_json())
        == config
        == fk.Config("cross_entropy", "adamw", ("accuracy",), 0.01, 0.01, None)
    )
    with pytest.raises(ValueError, match="Upgrade"):
        fk.Config.from_json(config.to_json().replace('"version": 1', '"version": 2'))
    with pytest.raises(ValueError, match=r"fitkit\.state"):
        fk.TrainerState.from_json(config.to_json())


def test_edits_between_fits_count_and_old_arrays_stay_alive():
    trainer = level_trainer(rows=2)
    net = trainer.model.module
    before = net.weight[...]
    trainer.fit(1)
    net.weight[...] += 100
    trainer.fit(1)
    assert (before, net.weight[...]) == (0, 96)


def test_a_new_head_between_fits_is_trained():
    trainer = net_trainer()
    trainer.fit(1)
    net = trainer.model.module
    net.head = nnx.Linear(8, 5, rngs=nnx.Rngs(1))
    trainer.fit(1)
    assert np.all(net.head.bias[...] != 0)


def test_a_callback_edits_weights_at_exact_steps():
    seen = []

    def halve(run):
        seen.append((run.step, float(run.module.weight[...])))
        run.module.weight[...] /= 2

    net = Identity(8.0)
    quiet(fk.compile(net, loss="mse"), (np.ones(3), np.ones(3)), batch_size=1).fit(
        1, callbacks=[hook(1, on_interval=halve)]
    )
    assert (seen, net.weight[...]) == ([(1, 8), (2, 4), (3, 2)], 1)
