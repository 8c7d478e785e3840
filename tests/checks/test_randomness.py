import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen, nnx
from helpers import Net, blobs, quiet, warnings_before_step_1

import fitkit as fk

DATA = blobs(8)


class Noisy(nnx.Module):
    """Applies `noise(key, hidden)` in any mode."""

    def __init__(self, noise):
        self.rngs = nnx.Rngs(0)
        self.layer = nnx.Linear(4, 3, rngs=self.rngs)
        self.noise = noise

    def __call__(self, x):
        return self.noise(self.rngs(), self.layer(x))


@dataclasses.dataclass(frozen=True)
class Config:
    deterministic: bool = False


class Configured(linen.Module):
    config: Config

    @linen.compact
    def __call__(self, x):
        return linen.Dropout(0.5)(linen.Dense(3)(x), deterministic=self.config.deterministic)


def classifier(module, **options):
    return fk.compile(module, loss="cross_entropy", **options)


MASKS = {
    "dropout": lambda key, h: h * jax.random.bernoulli(key, 0.5, h.shape) / 0.5,
    "comparison": lambda key, h: jnp.where(jax.random.uniform(key, h.shape) > 0.1, h, 0),
    "stochastic depth": lambda key, h: h * jnp.floor(0.9 + jax.random.uniform(key, (len(h), 1))),
    "in a loop": lambda key, h: jax.lax.scan(lambda h, k: (MASKS["dropout"](k, h), 0), h, jax.random.split(key))[0],
}
SAMPLES = {
    "normal": lambda key, h: h + jnp.exp(h) * jax.random.normal(key, h.shape),
    "gumbel": lambda key, h: h + jax.random.gumbel(key, h.shape),
    "gamma": lambda key, h: h * jax.random.gamma(key, 2.0, h.shape),
    "computed probabilities": lambda key, h: h * jax.random.bernoulli(key, nnx.sigmoid(h)),
    "a diffusion step": lambda key, h: h * jnp.linspace(0, 1, 9)[jax.random.randint(key, (len(h), 1), 0, 9)],
    "a rate of 0": lambda key, h: h * jax.random.bernoulli(key, 1.0, h.shape),
    "a projection as wide as the batch": lambda key, h: (
        jnp.tile(h, 3)[:, :8] @ jax.random.normal(jax.random.key(0), (8, 3))
    ),
    "a fixed mask": lambda key, h: h * jax.random.bernoulli(jax.random.key(0), 0.9, (3,)),
}


def test_dropout_whose_flag_is_in_a_config_is_told_before_step_1():
    trainer = quiet(classifier(Configured(Config())), DATA, DATA)
    with pytest.raises(fk.FitWarning, match=r'Dropout is on in evaluation.*allow="dropout_in_evaluation"'):
        trainer.fit(1)
    assert trainer.state.step == 0


def test_dropout_in_predictions_is_told_once():
    model = classifier(Configured(Config()))
    with pytest.warns(fk.FitWarning, match="Dropout is on") as given:
        model.predict(DATA[0])
        model.predict(DATA[0])
    assert len(given) == 1


def test_dropout_in_evaluation_can_be_meant():
    model = classifier(Configured(Config()), allow="dropout_in_evaluation")
    assert np.ptp(model.predict(np.ones((8, 4), np.float32)), axis=0).max() > 0


def test_an_unknown_name_in_allow_is_refused():
    with pytest.raises(ValueError, match=r"Unknown name in allow 'dropout'.*'dropout_in_evaluation'"):
        classifier(Net(), allow=["dropout"])


@pytest.mark.parametrize("name", MASKS)
def test_any_random_mask_in_evaluation_is_told(name):
    with pytest.raises(fk.FitWarning, match="Dropout is on"):
        classifier(Noisy(MASKS[name])).evaluate(DATA)


@pytest.mark.parametrize("name", SAMPLES)
def test_a_model_that_samples_on_purpose_is_not_warned_of(name):
    assert warnings_before_step_1(classifier(Noisy(SAMPLES[name])), DATA) == []


@pytest.mark.parametrize("where", ["model", "augmentation"])
def test_noise_from_a_constant_key_is_told(where):
    def noise(_, values):
        return values + jax.random.normal(jax.random.key(0), values.shape)

    options = {"augment": lambda key, x, y: (noise(key, x), y)} if where == "augmentation" else {}
    model = classifier(Noisy(noise) if where == "model" else Net(), **options)
    with pytest.raises(fk.FitWarning, match="Every training step draws the same random numbers"):
        quiet(model, DATA).fit(1)


def test_dropout_from_a_key_that_the_module_keeps_is_told():
    class OwnKey(nnx.Module):
        def __init__(self):
            self.layer = nnx.Linear(4, 3, rngs=nnx.Rngs(0))
            self.key = nnx.Variable(jax.random.key(0))

        def __call__(self, x):
            self.key[...], key = jax.random.split(self.key[...])
            return MASKS["dropout"](key, self.layer(x))

    (message,) = warnings_before_step_1(classifier(OwnKey()), DATA)
    assert "Dropout is on in evaluation" in message
