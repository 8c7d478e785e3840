"""`objective=`: what its function is given, what it may return, and what is refused."""

from contextlib import nullcontext

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen, nnx
from helpers import Level, Net, blobs, hook, quiet, same_bits, warnings_before_step_1, weights_of

import fitkit as fk
from fitkit.losses import Weighted

X = np.arange(1, 7, dtype=np.float32)


def scaled(module, batch):
    return module(batch.x) * batch.x


def loss_of(objective, data, batch_size=4, **options):
    return fk.compile(Level(1.0), objective=objective, **options).evaluate(data, batch_size=batch_size)


def test_an_objective_that_calls_a_built_in_loss_trains_as_that_loss_does():
    def classify(module, batch):
        return fk.losses.CrossEntropy()(module(batch.x), batch.y)

    nets = [Net(0.3), Net(0.3)]
    results = [
        quiet(fk.compile(net, **chosen), blobs(16), batch_size=8).fit(2)
        for net, chosen in zip(nets, [{"objective": classify}, {"loss": "cross_entropy"}], strict=True)
    ]
    assert results[0].history["loss"] == pytest.approx(results[1].history["loss"])
    for own, built_in in zip(*map(weights_of, nets), strict=True):
        np.testing.assert_allclose(own, built_in, atol=1e-6)


def test_step_counts_the_updates_done_also_in_evaluation_and_after_loading(tmp_path):
    def compiled():
        return fk.compile(Level(), objective=lambda m, b: (m(b.x), {"left": 3 - b.step, "mode": float(b.train)}))

    model = compiled()
    history = quiet(model, fk.Dataset(X), fk.Dataset(X), batch_size=3).fit(2).history
    assert history.steps["left"].tolist() == [3, 2, 1, 0]
    assert (history["val_left"], history["mode"], history["val_mode"]) == ([1, -1], [1, 1], [0, 0])
    model.save(tmp_path)
    loaded = compiled()
    loaded.load(tmp_path)
    assert loaded.evaluate(fk.Dataset(X))["left"] == -1


def test_key_is_new_for_each_step_and_function_and_repeats_in_evaluation():
    def draw(module, batch):
        return jax.random.uniform(batch.key)

    model = fk.compile(Level(), objective=lambda m, b: (m(b.x), {"own": draw(m, b)}), penalties={"a": draw, "b": draw})
    history = quiet(model, fk.Dataset(X), fk.Dataset(X), batch_size=3).fit(2).history
    assert len({value for name in ("own", "a", "b") for value in history.steps[name]}) == 12
    assert history["val_own"][0] == history["val_own"][1]


@pytest.mark.parametrize(
    ("objective", "expected"),
    [
        (scaled, X.mean()),
        (lambda m, b: scaled(m, b).mean(), X.mean()),
        (lambda m, b: jnp.tile(scaled(m, b), 2), X.mean()),
        (lambda m, b: Weighted(scaled(m, b), b.x), np.average(X, weights=X)),
        (lambda m, b: Weighted(jnp.tile(scaled(m, b), 2), jnp.tile(b.x > 3, 2)), 5),
    ],
)
def test_the_loss_of_a_set_is_exact_with_a_short_last_batch(objective, expected):
    assert loss_of(objective, fk.Dataset(X))["loss"] == pytest.approx(expected)


@pytest.mark.parametrize(
    "objective",
    [scaled, lambda m, b: Weighted(scaled(m, b), b.weights), lambda m, b: jnp.average(scaled(m, b), weights=b.weights)],
)
def test_row_weights_count_once_whoever_applies_them(objective):
    assert loss_of(objective, fk.Dataset(X, weights=X**2))["loss"] == pytest.approx(np.average(X, weights=X**2))


def test_each_term_has_its_own_weights():
    scores = loss_of(
        lambda m, b: (Weighted(scaled(m, b), b.x > 3), {"all": b.x, "low": Weighted(b.x, b.x < 3)}), fk.Dataset(X)
    )
    assert dict(scores) == pytest.approx({"loss": 5, "all": 3.5, "low": 1.5})


def test_a_random_mask_is_the_same_for_the_total_weight_of_an_accumulated_step():
    def masked(module, batch):
        return Weighted(module(batch.x), jax.random.uniform(batch.key, batch.x.shape))

    model = fk.compile(Level(), objective=masked, optimizer="sgd", lr=1.0, accumulate=3)
    quiet(model, fk.Dataset(X), batch_size=2).fit(2)
    assert model.module.weight[...] == pytest.approx(-2)


class Flagged(Level):
    def __call__(self, x, train=False):
        return super().__call__(x) + train

    def other(self, x, *, deterministic):
        return x * 0 + deterministic


def test_the_modules_methods_get_the_mode_unless_the_objective_passes_one():
    def objective(module, batch):
        return 0 * module(batch.x), {
            "own": module(batch.x),
            "set": module(batch.x, False),
            "other": module.other(batch.x),
        }

    model = fk.compile(Flagged(), objective=objective)
    history = quiet(model, fk.Dataset(X), fk.Dataset(X)).fit(1).history
    assert [history[key] for key in ("own", "set", "other", "val_own", "val_other")] == [[1], [0], [0], [0], [1]]
    assert type(model.module) is Flagged


class Pair(linen.Module):
    def setup(self):
        self.first, self.second = linen.Dense(1), linen.Dense(1)

    def value(self, x):
        return self.first(x).sum()

    def offset(self, x):
        return self.second(x)[:, 0]


def test_a_linen_module_gets_the_variables_of_all_methods_also_inside_a_gradient():
    def slope(module, batch):
        return (jax.vmap(jax.grad(module.value))(batch.x)[:, 0] - 3) ** 2 + module.offset(0 * batch.x) ** 2

    model = fk.compile(Pair(), objective=slope, optimizer="sgd", lr=0.5)
    quiet(model, fk.Dataset(X[:, None])).fit(1)
    assert sorted(model.variables["params"]) == ["first", "second"]
    assert model.variables["params"]["first"]["kernel"].item() == pytest.approx(3)


def offsets(module, batch):
    return module.offset(batch.x)


def test_a_linen_module_with_no_call_says_what_it_offers():
    model = fk.compile(Pair(), objective=offsets)
    with pytest.raises(TypeError, match="Pair has no variables yet, and no __call__"):
        model.predict(X[:, None], method="offset")
    with pytest.raises(AttributeError, match=r"no method 'second'.* give it one for each layer"):
        fk.compile(Pair(), objective=lambda m, b: m.second(b.x)).evaluate(fk.Dataset(X))
    warnings_before_step_1(model, fk.Dataset(X[:, None] / 6))
    with pytest.raises(TypeError, match="Pair has no __call__"):
        model.predict(X[:, None])
    assert "2 parameters" in model.summary(X[:, None])


def test_the_summary_of_a_module_with_no_call_lists_its_layers():
    class Holder(nnx.Module):
        def __init__(self):
            self.inner = nnx.Linear(2, 3, rngs=nnx.Rngs(0))

    table = fk.compile(Holder(), objective=lambda m, b: m.inner(b.x)).summary(np.ones((1, 2)))
    assert ["inner", "Linear", "9"] in [line.split() for line in table.splitlines()]


def test_a_term_may_not_take_the_name_of_the_tracked_gradient_norm():
    model = fk.compile(Level(), objective=lambda m, b: (m(b.x), {"grad_norm": b.x}))
    with pytest.raises(ValueError, match="'grad_norm' is taken"):
        quiet(model, fk.Dataset(X), track_grad_norm=True).fit(1)


@pytest.mark.parametrize(
    ("loss", "is_refused"),
    [
        (fk.losses.CrossEntropy(), True),
        (fk.losses.CrossEntropy(label_smoothing=0.1), True),
        (fk.losses.Focal(), True),
        (fk.losses.CrossEntropy(ignore_index=3), False),
        (lambda logits, y: fk.losses.CrossEntropy()(logits, y - 1), False),
        (lambda logits, y: fk.losses.CrossEntropy()(logits, y) * (y < 3), False),
        (lambda logits, y: Weighted(fk.losses.CrossEntropy()(logits, y), y < 3), False),
    ],
)
def test_a_label_with_no_output_is_refused_in_a_called_loss_unless_it_is_masked(loss, is_refused):
    x, y = blobs(8)
    model = fk.compile(nnx.Linear(4, 3, rngs=nnx.Rngs(0)), objective=lambda m, b: loss(m(b.x), b.y))
    with pytest.raises(fk.DataError, match=r"the label 3, .* 3 outputs") if is_refused else nullcontext():
        assert not warnings_before_step_1(model, (x, y + 1))


def test_predict_draws_new_samples_for_another_seed():
    class Sampler(Level):
        def __call__(self, x, rngs):
            return rngs.normal(x.shape)

    model = fk.compile(Sampler(), loss="mse")
    assert same_bits([model.predict(X), model.predict(X, seed=1)], [model.predict(X, seed=0), model.predict(X, seed=1)])
    assert not set(model.predict(X)) & set(model.predict(X, seed=1))


def test_optimizer_state_is_optaxs_own_and_outlives_the_next_fit():
    trainer = quiet(fk.compile(Level(), objective=lambda m, b: m(b.x), optimizer="adam"), fk.Dataset(X), batch_size=3)
    assert trainer.optimizer_state is None
    trainer.fit(1)
    state = trainer.optimizer_state
    counts = []
    trainer.fit(1, callbacks=[hook(1, on_interval=lambda run: counts.append(int(trainer.optimizer_state[0].count)))])
    assert counts == [3, 4]
    assert optax.tree_utils.tree_get(state, "mu")["weight"] == pytest.approx(0.19)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({}, "exactly one of loss, objective and phases, but got none"),
        ({"loss": "mse", "objective": scaled}, "but got loss and objective"),
        ({"objective": scaled, "metrics": ["mae"]}, "A metric scores outputs"),
        ({"objective": scaled, "loss_weights": [1]}, "loss_weights weighs"),
        ({"objective": "mse"}, "Pass it as loss="),
        ({"objective": fk.losses.Huber()}, "Pass it as loss="),
        ({"objective": lambda module, x, y: 0}, r"must take \(module, batch\)"),
    ],
)
def test_compile_refuses_what_has_no_meaning(arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        fk.compile(Level(), **arguments)


OUTSIDE = Level()


@pytest.mark.parametrize(
    ("objective", "options", "message"),
    [
        (lambda m, b: OUTSIDE(b.x), {}, "gives no gradient to any of its parameters"),
        (lambda m, b: jax.lax.stop_gradient(m(b.x)), {}, "gives no gradient"),
        (lambda m, b: None, {}, "returned a NoneType"),
        (lambda m, b: {"loss": m(b.x)}, {}, "To report further terms"),
        (lambda m, b: (m(b.x), {"lr": b.x}), {}, "'lr' is taken"),
        (lambda m, b: Weighted(m(b.x), jnp.ones((6, 2))), {}, "each value needs a weight of its own"),
        (lambda m, b: Weighted(b.x, m(b.x)), {"accumulate": 2}, "whose weights have a gradient"),
        (lambda m, b: m(b.x) if b.step > 3 else 0, {}, "choose with jnp.where"),
        (lambda m, b: m(b.x) + b.outputs, {}, "only a penalty gets outputs"),
    ],
)
def test_a_mistaken_objective_is_refused_before_step_1(objective, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        warnings_before_step_1(fk.compile(Level(), objective=objective, **options), fk.Dataset(X))


def test_get_preds_and_added_metrics_are_refused_for_want_of_outputs():
    trainer = quiet(fk.compile(Level(), objective=scaled), fk.Dataset(X))
    with pytest.raises(ValueError, match="Use predict"):
        trainer.get_preds(X)
    with pytest.raises(ValueError, match="A metric scores outputs"):
        trainer.add_metric("mae")
    with pytest.raises(ValueError, match='by "loss" alone'):
        trainer.permutation_importance(fk.Dataset(X), metric="mae")


@pytest.mark.parametrize(
    ("objective", "expected"),
    [
        (lambda m, b: (m(b.x) - b.y) ** 2, "pairs every row with every other"),
        (lambda m, b: (m(b.x)[:, 0] * b.y).sum() / b.y.sum(), "Return fk.losses.Weighted"),
        (lambda m, b: Weighted((m(b.x)[:, 0] - b.y) ** 2, b.y), None),
        (lambda m, b: (m(b.x)[:, 0, None] - b.y[None, :]) ** 2, None),
        (lambda m, b: jax.grad(lambda x: m(x).sum())(b.x) ** 2, None),
    ],
)
def test_an_objective_that_mixes_rows_by_accident_is_told(objective, expected):
    model = fk.compile(nnx.Linear(1, 1, rngs=nnx.Rngs(0)), objective=objective, accumulate=2)
    given = warnings_before_step_1(model, (X[:, None] / 6, X))
    assert [expected in warning for warning in given] == ([True] if expected else [])


def test_a_nan_is_traced_to_the_term():
    def objective(module, batch):
        root = jnp.sqrt(1.5 - batch.step)
        return module(batch.x) + root, {"fine": batch.x, "root": root}

    with pytest.raises(fk.NonFiniteLossError, match=r"step 3.*the objective objective itself.*its terms: 'root'\."):
        quiet(fk.compile(Level(), objective=objective), fk.Dataset(X)).fit(4)
