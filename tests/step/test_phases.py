"""`phases=`: optimizers that take turns on each batch."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from helpers import Level, quiet, warnings_before_step_1

import fitkit as fk

DATA = fk.Dataset(np.zeros(2, np.float32))


class Players(nnx.Module):
    def __init__(self):
        self.a, self.b = Level(1.0), Level(2.0)

    @property
    def values(self):
        return [float(self.a.weight[...]), float(self.b.weight[...])]


def product(module, batch):
    return module.a(batch.x) * module.b(batch.x)


def phases(first=product, second=product, repeat=1, optimizer="sgd"):
    return {
        "one": fk.Phase(first, trainable="a", optimizer="sgd", lr=0.1, repeat=repeat),
        "two": fk.Phase(second, trainable="b", optimizer=optimizer, lr=0.5),
    }


def test_each_phase_sees_the_update_of_the_one_before():
    model = fk.compile(Players(), phases=phases(repeat=2))
    trainer = quiet(model, DATA, DATA)
    history = trainer.fit(1).history
    # a goes 1, 0.8, 0.6 with the gradient b = 2. Then b has the gradient 0.6.
    assert model.module.values == pytest.approx([0.6, 1.7])
    assert [history[key][0] for key in ("one_loss", "two_loss", "loss", "lr")] == pytest.approx([1.8, 1.2, 3, 0.1])
    assert [history.steps[key][0] for key in ("one_loss", "loss")] == pytest.approx([1.8, 3])
    assert history["val_loss"] == pytest.approx([2 * 0.6 * 1.7])
    assert (trainer.state.step, list(trainer.optimizer_state)) == (1, ["one", "two"])


def test_a_schedule_scales_all_learning_rates_alike():
    model = fk.compile(Players(), phases=phases(optimizer=optax.sgd))
    quiet(model, DATA).fit(1, lr=0.2)
    assert model.module.values == pytest.approx([0.6, 2 - 1.0 * 0.6])


def test_beside_a_ready_optimizer_each_phase_keeps_its_own_learning_rate():
    chosen = phases() | {"two": fk.Phase(product, trainable="b", optimizer=optax.sgd(0.5))}
    trainer = quiet(fk.compile(Players(), phases=chosen), DATA)
    trainer.fit(1)
    assert trainer.model.module.values == pytest.approx([0.8, 1.6])
    with pytest.raises(ValueError, match="ready transformation"):
        trainer.fit_one_cycle(1)


def test_each_turn_has_a_new_key_and_a_shared_term_gets_the_phases_name():
    drawn = []

    def noisy(module, batch):
        noise = jax.random.uniform(batch.key)
        jax.debug.callback(lambda value: drawn.append(float(value)), noise)
        return product(module, batch), {"noise": noise}

    history = quiet(fk.compile(Players(), phases=phases(noisy, noisy, repeat=3)), DATA).fit(2).history
    assert len(set(drawn)) == 8
    assert 3 * sum(history["one_noise"]) + sum(history["two_noise"]) == pytest.approx(sum(drawn))


def test_a_round_that_fails_changes_nothing_and_names_its_phase():
    def fails_after_one_round(module, batch):
        return product(module, batch) + 0 * jnp.log(module.a.weight[...] - 0.7)

    model = fk.compile(Players(), phases=phases(second=fails_after_one_round))
    with pytest.raises(fk.NonFiniteLossError, match=r"step 2.* It began in the phase 'two'"):
        quiet(model, DATA).fit(3)
    assert model.module.values == pytest.approx([0.8, 1.6])


def test_an_optimizer_that_ruins_the_weights_is_blamed_and_not_the_next_phase():
    ruinous = fk.Phase(product, trainable="a", optimizer=lambda lr: optax.scale(-lr * jnp.inf))
    with pytest.raises(fk.NonFiniteLossError, match=r"in the phase 'one', whose optimizer ruined 'a\.weight'"):
        quiet(fk.compile(Players(), phases=phases() | {"one": ruinous}), DATA).fit(1)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"phases": {"one": fk.Phase(product, trainable="c")}}, "of the phase 'one' is 'c', which matches none"),
        ({"phases": {"one": product}}, r"must be fk.Phase\("),
        ({"phases": list(phases().values())}, "a dict of fk.Phase objects"),
        ({"phases": {"val": fk.Phase(product, trainable="a")}}, "'val_loss' is taken"),
        ({"phases": phases(), "lr": 0.1, "grad_clip": 1}, "each one has its own 'lr', 'grad_clip'"),
        ({"phases": phases(), "trainable": "a"}, "each one has its own 'trainable'"),
        ({"phases": phases(), "penalties": {"p": product}}, "whose loss a penalty belongs to"),
        ({"phases": phases(), "metrics": "mae"}, "A metric scores outputs"),
        (
            {"phases": phases(second=lambda m, b: m.a(b.x))},
            r"'two' gives no gradient to any of its parameters \('b.weight",
        ),
    ],
)
def test_what_has_no_meaning_is_refused_before_step_1(arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        warnings_before_step_1(fk.compile(Players(), **arguments), DATA)


def test_fine_tune_is_refused_and_predict_needs_a_layer():
    model = fk.compile(Players(), phases=phases())
    with pytest.raises(ValueError, match="so do phases"):
        quiet(model, DATA).fine_tune(1, "a")
    with pytest.raises(TypeError, match="Players has no __call__"):
        model.predict(DATA)
    assert model.predict(DATA, method="b").tolist() == [2, 2]
