"""Linen, several inputs and outputs, and losses with settings."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen, nnx
from helpers import Identity, blobs, hook, quiet
from scipy.special import expit, log_softmax
from sklearn import metrics as sk

import fitkit as fk

X, Y = blobs(40)
LN3 = np.log(3)


class Classic(linen.Module):
    rate: float = 0.0

    def setup(self):
        self.first, self.norm = linen.Dense(8, use_bias=False), linen.BatchNorm(momentum=0.9)
        self.dropout, self.head = linen.Dropout(self.rate), linen.Dense(3)

    def embed(self, x, train):
        return self.norm(self.first(x), use_running_average=not train)

    def __call__(self, x, train):
        self.sow("intermediates", "x", x)
        return self.head(self.dropout(self.embed(x, train), deterministic=not train))


def test_a_linen_module_trains_as_in_a_plain_loop():
    variables = Classic().init(jax.random.key(1), X, False)
    model = fk.compile(Classic(), loss="cross_entropy", optimizer="sgd", lr=0.1, variables=variables)
    quiet(model, (X, Y), batch_size=20, shuffle=False).fit(1)

    def objective(params, rows):
        logits, changed = Classic().apply({**variables, "params": params}, X[rows], True, mutable=["batch_stats"])
        return optax.softmax_cross_entropy_with_integer_labels(logits, Y[rows]).mean(), changed

    for rows in (slice(20), slice(20, 40)):
        grads, changed = jax.grad(objective, has_aux=True)(variables["params"], rows)
        variables = {**changed, "params": jax.tree.map(lambda p, g: p - 0.1 * g, variables["params"], grads)}
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-5), model.variables, variables)
    embedded = Classic().apply(variables, X, False, method="embed")
    np.testing.assert_allclose(model.predict(X, method=Classic.embed), embedded, atol=1e-5)
    assert ["params.first", "Dense", "(40,", "8)", "32"] in [line.split() for line in model.summary(X).splitlines()]
    with pytest.raises(ValueError, match=r"Unknown method 'embd'.*'embed'"):
        model.predict(X, method="embd")
    with pytest.raises(fk.ShapeError, match="do not fit the model"):
        model.predict(X[:, :3])


def test_a_linen_module_is_made_from_the_data_resumes_and_loads(tmp_path):
    def fit(*callbacks, **options):
        trainer = quiet(fk.compile(Classic(0.5), loss="cross_entropy"), (X, Y), (X, Y), batch_size=8, **options)
        trainer.fit_with_early_stopping(3, callbacks=callbacks)
        return trainer

    fit(hook(7, on_interval=lambda run: run.stop()), directory=tmp_path)
    resumed, loaded = fit(directory=tmp_path, if_exists="resume"), fk.compile(Classic(0.5), loss="cross_entropy")
    assert resumed.history == fit().history != fit(seed=1).history
    resumed.model.save(tmp_path)
    loaded.load(tmp_path)
    assert (loaded.predict(X) == resumed.model.predict(X)).all()


class Pair(Identity):
    def __call__(self, scores, size):
        return {"kind": super().__call__(scores), "price": size[:, None], "spare": size}


def test_each_output_has_its_loss_weight_and_metrics(tmp_path):
    generator = np.random.default_rng(0)
    size, price, w = generator.random((3, 40))
    data = fk.Dataset({"scores": X[:, :3], "size": size}, {"kind": np.array([*"abc"])[Y], "price": price}, weights=w)
    losses = {"kind": fk.losses.CrossEntropy(class_weight={"b": 3}), "price": "mae"}
    model = fk.compile(
        Pair(), loss=losses, loss_weights={"price": 0.5}, metrics={"kind": ["f1", "auroc"], "price": "r2"}
    )
    history = quiet(model, data, data, batch_size=7, directory=tmp_path).fit(1).history
    kind = np.average(-log_softmax(X[:, :3], 1)[np.arange(40), Y], weights=w * np.where(Y == 1, 3, 1))
    expected = {"kind_loss": kind, "price_loss": sk.mean_absolute_error(price, size, sample_weight=w)}
    expected |= {"loss": kind + 0.5 * expected["price_loss"], "price_r2": sk.r2_score(price, size, sample_weight=w)}
    expected["kind_f1"] = sk.f1_score(Y, X[:, :3].argmax(1), average="macro", sample_weight=w)
    for key, value in expected.items():
        assert [*history[key], *history[f"val_{key}"]] == pytest.approx([value] * 2, 1e-5)
    model.get_preds(data, with_x=True).top_losses(40).save(tmp_path / "p")
    predictions = fk.Predictions.load(tmp_path / "p")
    assert predictions.score("loss") == pytest.approx(expected["loss"], 1e-5)
    assert predictions.output("kind").score("loss") == pytest.approx(kind, 1e-5)
    assert predictions.output("kind").score("auroc") == pytest.approx(history["val_kind_auroc"][0])
    assert predictions.to_pandas().sort_index()["price_target"].tolist() == price.tolist()
    assert set(model.get_preds(data.x).decoded["kind"]) == {"a", "b", "c"}
    assert "kind" in repr(predictions)
    assert model.permutation_importance(data, metric="price_r2", repeats=1)["x['scores'] 0"] == 0


@pytest.mark.parametrize(
    ("options", "x", "message"),
    [
        ({"loss": "mse"}, (X, Y), "Give a loss and metrics for each output"),
        ({"loss": {"prize": "mse"}}, (X, Y), "name 'prize'"),
        ({"loss": {"price": "mse"}}, {"scores": X, "area": Y}, "forward="),
        ({"loss": {"price": "mse", "spare": "mse"}, "metrics": ["mae"]}, (X, Y), "for each output"),
    ],
)
def test_mismatched_names_are_refused(options, x, message):
    with pytest.raises(fk.ShapeError, match=message):
        quiet(fk.compile(Pair(), **options), (x, Y)).fit(1)


def test_forward_no_targets_and_alignment_within_trees():
    seen = []

    def forward(module, x, train):
        seen.append(train)
        return module(x["u"], x["v"])

    model = fk.compile(Pair(), loss=lambda outputs, _: (outputs["price"] - outputs["spare"] + 1) ** 2, forward=forward)
    data = fk.Dataset({"u": X, "v": X[:, 0]})
    assert quiet(model, data, data).fit(1).history["val_loss"] == pytest.approx([1])
    assert (set(seen), model.get_preds(data).losses.shape) == ({True, False}, (40,))


def test_sowing_shared_weights_attention_and_recurrence():
    class Busy(nnx.Module):
        def __init__(self, rngs):
            self.embed = self.same = nnx.Embed(5, 8, rngs=rngs)
            self.attend = nnx.MultiHeadAttention(2, 8, dropout_rate=0.1, rngs=rngs)
            self.recur = nnx.RNN(nnx.GRUCell(8, 8, rngs=rngs))

        def __call__(self, ids):
            x = self.recur(self.embed(ids))
            self.sow(nnx.Intermediate, "x", x)
            return self.same.attend(x + self.attend(x))

    ids, net = np.random.default_rng(0).integers(0, 5, (64, 6)), Busy(nnx.Rngs(0))
    assert quiet(fk.compile(net, loss="cross_entropy", lr=0.03), (ids, ids)).fit(15).history["accuracy"][-1] > 0.95
    assert net.embed is net.same


def test_sampling_at_evaluation_repeats_and_leaves_training_alone():
    class Noisy(Identity):
        def __call__(self, x, rngs):
            return self.weight[...] * x + jax.random.normal(rngs.noise(), x.shape)

    first, second = (quiet(fk.compile(Noisy(), loss="mse"), (X, X), valid) for valid in (None, (X, X)))
    assert first.fit(2).history.steps == second.fit(2).history.steps
    assert second.evaluate() == second.evaluate()


@pytest.mark.parametrize("batch_size", [2, 3, 9])
def test_ignored_positions_count_nowhere(batch_size):
    generator = np.random.default_rng(0)
    logits, y, w = generator.normal(size=(9, 5, 3)), generator.integers(0, 3, (9, 5)), generator.random(9)
    y[generator.random(y.shape) < 0.4] = y[:2] = -1
    real, data = y >= 0, fk.Dataset(logits, y, weights=w)
    kappa, weights = fk.metrics.from_numpy(sk.cohen_kappa_score, "kappa"), np.repeat(w, 5)[real.ravel()]
    model = fk.compile(Identity(), loss=fk.losses.CrossEntropy(ignore_index=-1), metrics=["f1", "perplexity", kappa])
    history = quiet(model, data, data, batch_size=batch_size, shuffle=False).fit(1).history
    truth, guess = y[real], logits[real].argmax(1)
    loss = np.average(-log_softmax(logits[real], 1)[np.arange(len(truth)), truth], weights=weights)
    f1 = sk.f1_score(truth, guess, average="macro", sample_weight=weights)
    expected = {"loss": loss, "val_loss": loss, "f1": f1, "val_perplexity": np.exp(loss)}
    expected["val_kappa"] = sk.cohen_kappa_score(truth, guess, sample_weight=weights)
    assert {key: history[key][0] for key in expected} == pytest.approx(expected, 1e-5)
    predictions = model.get_preds(data)
    assert [predictions.score("loss"), predictions.score("f1")] == pytest.approx([loss, f1], 1e-5)
    np.testing.assert_allclose(predictions.confusion_matrix(), sk.confusion_matrix(truth, guess, sample_weight=weights))


@pytest.mark.parametrize(
    ("loss", "outputs", "y", "expected"),
    [
        (fk.losses.CrossEntropy(ignore_index=-1), [[0, LN3]] * 2, [0, -1], np.log(4)),
        (fk.losses.CrossEntropy(ignore_index=255), [[0, LN3]] * 2, np.uint8([0, 255]), np.log(4)),
        (fk.losses.CrossEntropy(label_smoothing=0.2), [[0, LN3]], [1], 0.1 * np.log(4) + 0.9 * np.log(4 / 3)),
        (fk.losses.CrossEntropy(class_weight=[3, 1]), [[0, LN3]] * 2, [0, 1], (3 * np.log(4) + np.log(4 / 3)) / 4),
        (fk.losses.Focal(2), [[0, LN3]], [0], 0.75**2 * np.log(4)),
        (fk.losses.BinaryFocal(2, alpha=0.25), [LN3], [0], 0.75 * 0.75**2 * np.log(4)),
        (fk.losses.BinaryCrossEntropy(pos_weight=[2, 5]), [[LN3, LN3]], [[1, 0]], np.log(4 / 3) + np.log(4) / 2),
        (fk.losses.BinaryCrossEntropy(ignore_index=-1), [[[1.0], [9]]], [[1, -1]], -np.log(expit(1))),
        (fk.losses.Huber(2), [5.0], [0], 8),
    ],
    ids=str,
)
def test_losses_with_settings_by_hand(loss, outputs, y, expected):
    assert fk.compile(Identity(), loss=loss).evaluate((outputs, y))["loss"] == pytest.approx(expected, 1e-5)


def test_a_class_weight_that_matches_no_class_is_refused():
    with pytest.raises(fk.DataError, match="class_weight names 5"):
        fk.compile(Identity(), loss=fk.losses.CrossEntropy(class_weight={5: 2})).evaluate((jnp.eye(2), [0, 1]))
