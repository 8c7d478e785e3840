"""Freezing, accumulation, averaging, schedules and their combinations, against a plain NNX loop."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen, nnx
from helpers import (
    Identity,
    Level,
    Net,
    blobs,
    hook,
    level_trainer,
    mean_output,
    net_trainer,
    quiet,
    same_bits,
    weights_of,
    zeros,
)

import fitkit as fk
from fitkit.adapters.nnx import take_apart
from fitkit.step.objective import Forward
from fitkit.tracing.jaxpr import equations

X, Y = blobs(50)


class Tagger(nnx.Module):
    def __init__(self):
        self.body, self.head = nnx.Linear(2, 6, rngs=nnx.Rngs(0)), nnx.Linear(6, 3, rngs=nnx.Rngs(1))

    def __call__(self, x):
        return self.head(jnp.tanh(self.body(x)))


@pytest.mark.parametrize(
    "seed", [seed if seed in (1, 2, 7) else pytest.param(seed, marks=pytest.mark.slow) for seed in range(8)]
)
def test_combinations_equal_a_plain_loop(seed):
    generator = np.random.default_rng(seed)
    x, y, w = generator.normal(size=(23, 4, 2)), generator.integers(-1, 3, (23, 4)), generator.random(23)
    group, is_frozen, ema, is_stream = int(generator.integers(1, 5)), seed % 2, [None, 0.8][seed // 2 % 2], seed >= 4
    edges = [0, 2, 9, 12, 15, 19, 23] if is_stream else [*range(0, 23, 4), 23]
    data = (
        fk.Stream([(x[a:b], y[a:b], w[a:b]) for a, b in itertools.pairwise(edges)])
        if is_stream
        else fk.Dataset(x, y, weights=w)
    )
    options = {"accumulate": group, "ema": ema, "trainable": "head" if is_frozen else None, "lr_scales": {"bias": 0.5}}
    model = fk.compile(
        Tagger(), loss=fk.losses.CrossEntropy(ignore_index=-1), weight_decay=0.1, grad_clip=0.2, **options
    )
    schedule = optax.linear_schedule(0.05, 0.01, 10)
    history = quiet(model, data, batch_size=4, shuffle=False, track_grad_norm=True).fit(2, lr=schedule).history

    _, params, _ = nnx.split(Tagger(), nnx.PathContains("head") if is_frozen else nnx.Param, ...)
    params = nnx.to_pure_dict(params)
    decayed = jax.tree.map(lambda leaf: leaf.ndim > 1, params)
    optimizer = optax.chain(optax.clip_by_global_norm(0.2), optax.adamw(schedule, weight_decay=0.1, mask=decayed))
    state, averaging, steps = optimizer.init(params), optax.ema(ema or 0), []
    mean = averaging.init(params)

    @jax.jit
    @jax.value_and_grad
    def objective(params, mask):
        net, mass = Tagger(), (y >= 0) * (w * mask)[:, None]
        nnx.update(net, params)
        return (optax.softmax_cross_entropy_with_integer_labels(net(x), y.clip(0)) * mass).sum() / mass.sum()

    for start, stop in [*itertools.pairwise([*edges[:-1:group], 23])] * 2:
        loss, grads = objective(params, (start <= np.arange(23)) & (np.arange(23) < stop))
        updates, state = jax.jit(optimizer.update)(grads, state, params)
        params = jax.tree.map(lambda p, u: p + u * (1 if p.ndim > 1 else 0.5), params, updates)
        final, mean = averaging.update(params, mean)
        steps.append((loss, optax.tree.norm(grads)))
    expected = Tagger()
    nnx.update(expected, final)
    np.testing.assert_allclose(np.transpose([history.steps["loss"], history.steps["grad_norm"]]), steps, rtol=2e-4)
    for found, wanted in zip(weights_of(model.module), weights_of(expected), strict=True):
        np.testing.assert_allclose(found, wanted, atol=2e-5)


@pytest.mark.slow
@pytest.mark.parametrize(("precision", "stop_at"), [("bfloat16", 3), ("float16", 6)])
def test_everything_at_once_resumes_to_the_same_bits(precision, stop_at, tmp_path):
    def fit(directory, *more):
        options = {
            "precision": precision,
            "accumulate": 2,
            "ema": 0.7,
            "augment": [fk.augment.noise(), fk.augment.mixup()],
        }
        model = fk.compile(Net(0.2), loss="cross_entropy", lr=0.05, **options)
        often = {"validate_every": 2, "validate_every_steps": 3, "track_grad_norm": True}
        trainer = quiet(model, (X, Y), (X, Y), batch_size=8, directory=directory, if_exists="resume", **often)
        callbacks = [
            fk.ReduceLROnPlateau(0.5, 1, monitor="loss", min_delta=9),
            fk.RecalibrateBatchNorm(),
            fk.Rollback(),
        ]
        trainer.fine_tune(4, "head", callbacks=[*callbacks, fk.EarlyStopping(), *more])
        return trainer

    unbroken = fit(tmp_path / "a")
    assert fit(tmp_path / "b", hook(stop_at, on_interval=lambda run: run.stop())).state.step == stop_at
    resumed = fit(tmp_path / "b")
    assert resumed.history == unbroken.history == fk.History.load(tmp_path / "b")
    assert same_bits(weights_of(resumed.model.module), weights_of(unbroken.model.module))
    assert list(resumed.history.validations) == list(range(3, 21, 3))
    assert np.isnan(resumed.history["val_loss"]).tolist() == [False, False, True, False, False]
    assert fk.TrainerState.from_json(resumed.state.to_json()).history == resumed.history
    assert fk.Config.from_json(resumed.model.config.to_json()) == resumed.model.config


def test_accumulation_by_hand():
    model = fk.compile(Level(), loss=mean_output, optimizer="sgd", lr=0.1, accumulate=4)
    quiet(model, zeros(10), batch_size=2).fit(1)
    assert float(model.module.weight[...]) == pytest.approx(-0.2)
    model = fk.compile(Level(), loss=mean_output, accumulate=2)
    rates = quiet(model, zeros(10), batch_size=2).fit_one_cycle(4, 1).history.steps["lr"]
    assert (len(rates), rates.argmax()) == (12, 3)


def test_accumulation_holds_one_batchs_activations():
    def scratch(**options):
        net = nnx.Sequential(nnx.Linear(4, 2048, rngs=nnx.Rngs(0)), nnx.tanh, nnx.Linear(2048, 3, rngs=nnx.Rngs(0)))
        model = fk.compile(net, loss="cross_entropy", accumulate=options.pop("accumulate", 1))
        quiet(model, blobs(2048), **options).fit(1)
        (program,) = model._recipe.programs._programs.values()
        return program._compiled.result()[0].memory_analysis().temp_size_in_bytes

    assert scratch(batch_size=256, accumulate=8) < scratch(batch_size=2048) / 4


class Flagged(Net):
    def __call__(self, x, train):
        return self.head(self.norm(self.first(x), use_running_average=not train))


class Classic(linen.Module):
    @linen.compact
    def __call__(self, x, train):
        return linen.Dense(3, name="head")(linen.BatchNorm(use_running_average=not train)(x))


@pytest.mark.parametrize("make", [Net, Flagged, Classic])
def test_a_frozen_batch_norm_uses_and_keeps_its_statistics(make):
    model = fk.compile(make(), loss="cross_entropy", trainable="head", lr=1e-20)
    before = model.evaluate((X, Y))["loss"]
    history = quiet(model, (X, Y), (X, Y), batch_size=10).fit(2).history
    assert history["loss"] + history["val_loss"] == pytest.approx([before] * 4, 1e-5)


def test_lora_trains_alone_and_a_filter_must_match():
    net = nnx.LoRALinear(4, 3, lora_rank=2, rngs=nnx.Rngs(0))
    kernel = np.array(net.kernel[...])
    trainer = quiet(fk.compile(net, loss="cross_entropy", trainable=nnx.LoRAParam, lr=0.05), (X, Y))
    assert trainer.fit(30).history["accuracy"][-1] > 0.8
    assert (net.kernel[...] == kernel).all()
    assert sum(leaf.size for leaf in trainer._optimizer_state.leaves) == 1 + 2 * (4 * 2 + 2 * 3)
    with pytest.raises(ValueError, match=r"'haed'.*'head.kernel'"):
        fk.compile(Net(), loss="mse", trainable="haed")


@pytest.mark.parametrize("precision", ["bfloat16", "float16"])
def test_every_product_is_16_bit_and_the_rest_is_not(precision):
    class Deep(nnx.Module):
        def __init__(self, rngs):
            self.embed, self.norm = nnx.Embed(3000, 4, rngs=rngs), nnx.BatchNorm(4, momentum=0.5, rngs=rngs)
            self.conv, self.recur = nnx.Conv(4, 4, 3, rngs=rngs), nnx.RNN(nnx.LSTMCell(4, 3, rngs=rngs))
            self.bare = nnx.Param(jnp.eye(3))

        def __call__(self, ids):
            return self.recur(self.conv(self.norm(self.embed(ids))))[:, -1] @ self.bare[...]

    ids, net = np.repeat(2049 + Y[:, None], 3, 1), Deep(nnx.Rngs(0))  # 16 bits cannot tell these ids apart.
    model = fk.compile(net, loss="cross_entropy", precision=precision, lr=0.1)
    blueprint, weights = take_apart(net)
    forward = Forward(model._recipe, blueprint, "", None, train=True)
    traced = jax.make_jaxpr(jax.grad(lambda weights: forward.outputs(weights, ids, 0, 0)[0].sum()))(weights)
    products = [e for e in equations(traced.jaxpr) if e.primitive.name in ("dot_general", "conv_general_dilated")]
    assert len(products) > 8
    assert {str(var.aval.dtype) for product in products for var in product.invars} == {precision}
    assert quiet(model, (ids, Y), batch_size=50).fit(25).history["accuracy"][-1] == 1
    assert {array.dtype for array in (*weights_of(net), model.predict(ids))} == {np.dtype("float32")}


@pytest.mark.parametrize("gradient", [1e-9, 100.0])
def test_the_loss_scale_saves_small_gradients_and_skips_overflows(gradient):
    net = nnx.Linear(1, 1, use_bias=False, kernel_init=nnx.initializers.zeros, rngs=nnx.Rngs(0))
    model = fk.compile(net, loss=lambda out, _: out * gradient, optimizer="sgd", lr=0.1 / gradient, precision="float16")
    quiet(model, (np.ones((10, 1)), np.ones(10)), batch_size=1).fit(1)
    skipped = 6 if gradient > 1 else 0  # 100 * 2**9 is the first that fits float16.
    assert float(net.kernel[0, 0]) == pytest.approx(-0.1 * (10 - skipped), 0.01)


def test_training_goes_on_from_the_raw_weights_unless_they_are_edited():
    model = fk.compile(Level(), loss=mean_output, optimizer="sgd", lr=1, ema=0.5)
    trainer = quiet(model, zeros(2), zeros(2), batch_size=1)
    assert trainer.fit(1).history["val_loss"] == pytest.approx([(0.5 * -1 + -2) / 1.5])
    assert trainer.fit(1).history.steps["loss"].tolist() == [-2, -3]
    model.module.weight[...] = 10.0
    assert trainer.fit(1).history.steps["loss"].tolist() == [10, 9]


def test_schedules_are_sized_to_the_fit():
    def rates(schedule):
        return level_trainer(6).fit(1, lr=schedule).history.steps["lr"].tolist()

    assert rates(fk.schedules.flat_cosine(1, pct_start=0.5)) == pytest.approx([1, 1, 1, 1, 0.75, 0.25])
    assert rates(fk.schedules.warm_restarts(1, 2, growth=2)) == pytest.approx(
        [1, 0.5, 1, 0.853553, 0.5, 0.146447], 1e-5
    )


def test_a_plateau_lowers_a_schedule_with_cooldown_and_floor():
    trainer = quiet(fk.compile(Identity(), loss="mse"), zeros(2), zeros(2))
    plateau = fk.ReduceLROnPlateau(0.5, 2, cooldown=1, min_lr=0.3)
    rates = trainer.fit(11, lr=lambda step: 1.0 if step < 10 else 0.1, callbacks=[plateau]).history["lr"]
    assert rates == pytest.approx([1, 1, 1, 0.5, 0.5, 0.5, 0.3, 0.3, 0.3, 0.3, 0.1])
    with pytest.raises(ValueError, match="function of the rate"):
        quiet(fk.compile(Identity(), loss="mse", optimizer=optax.sgd(1)), zeros(2), zeros(2)).fit(
            1, callbacks=[plateau]
        )


def test_lr_find_leaves_no_trace(tmp_path):
    plain, trainer = (
        net_trainer(0.2),
        net_trainer(0.2, directory=tmp_path / "run", callbacks=[hook(on_fit_begin=print)]),
    )
    sweep = trainer.lr_find(end_lr=1e30)
    assert not (tmp_path / "run").exists()
    assert sweep.lrs[0] == 1e-7 < sweep.suggestion < 3
    assert len(sweep.plot().lines[0].get_xdata()) == len(sweep.losses) < 100
    assert trainer.fit(2).history == plain.fit(2).history
    assert same_bits(weights_of(trainer.model.module), weights_of(plain.model.module))


@pytest.mark.parametrize("make", [lambda: nnx.BatchNorm(4, rngs=nnx.Rngs(0)), Classic])
def test_a_short_fit_warns_and_recalibrating_gives_the_datas_statistics(make):
    with pytest.warns(fk.FitWarning, match=r"momentum 0\.99.* 200 batches.*13%.*RecalibrateBatchNorm"):
        quiet(fk.compile(make(), loss="cross_entropy"), (X, Y), batch_size=25).fit(100)
    model = fk.compile(make(), loss="cross_entropy")
    quiet(model, (X + 5, Y), batch_size=8).fit(1, callbacks=[fk.RecalibrateBatchNorm()])
    np.testing.assert_allclose(jax.tree.leaves(nnx.state(model.module, nnx.BatchStat)), [X.mean(0) + 5, X.var(0)], 1e-4)


def test_the_restored_best_epoch_is_recalibrated_too():
    model, x = fk.compile(Net(), loss="cross_entropy", lr=0.03), X + 5
    callbacks = [fk.RecalibrateBatchNorm(), fk.EarlyStopping(9, monitor="loss", mode="max")]
    assert quiet(model, (x, Y), batch_size=10).fit(3, callbacks=callbacks).best_epoch < 3
    np.testing.assert_allclose(model.module.norm.mean[...], model.module.first(x).mean(0), 1e-4)


def test_fine_tuning_respects_what_was_frozen_or_slowed():
    net = Tagger()
    before = weights_of(net)
    model = fk.compile(net, loss="cross_entropy", trainable=["body", "head.bias"], lr_scales={"body.bias": 0})
    quiet(model, (X[:, :2], Y)).fine_tune(1, "head")
    assert [bool((old != new).any()) for old, new in zip(before, weights_of(net), strict=True)] == [0, 1, 1, 0]


def test_an_average_of_bfloat16_weights_keeps_moving():
    net = nnx.Linear(1, 1, use_bias=False, param_dtype=jnp.bfloat16, rngs=nnx.Rngs(0))
    data = np.ones((6000, 1)), np.repeat([1, 1.5], [2000, 4000])
    quiet(fk.compile(net, loss="mse", optimizer="sgd", lr=0.1, ema=0.999), data, batch_size=1, shuffle=False).fit(1)
    assert float(net.kernel[0, 0]) == pytest.approx(1.5, 0.04)


def test_a_time_limit_and_a_debugger():
    assert "time limit" in level_trainer().fit(10**6, callbacks=[fk.TimeLimit(0.05)]).stop_reason
    seen = []

    class Nosy(Identity):
        def __call__(self, x):
            seen.append(float(x[0]))
            return super().__call__(x)

    with jax.disable_jit():
        model = fk.compile(Nosy(), loss="mse", ema=0.9, accumulate=2, precision="bfloat16")
        quiet(model, (np.arange(4.0), np.zeros(4)), batch_size=2, shuffle=False).fit(1)
        model.predict([7.0])
    assert seen[-3:] == [0, 2, 7]


@pytest.mark.parametrize(
    "options",
    [{"accumulate": 0}, {"ema": 1}, {"precision": "half"}, {"augment": fk.augment.flip}, {"lr_scales": {"none": 1}}],
    ids=lambda options: next(iter(options)),
)
def test_bad_values_are_refused(options):
    with pytest.raises((ValueError, TypeError), match=next(iter(options))):
        fk.compile(Net(), loss="mse", **options)
