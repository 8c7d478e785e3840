"""Sets of different sizes: which rows each step gets, how they train and score, and what is refused."""

from contextlib import closing

import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pytest
from flax import linen, nnx
from helpers import Level, hook, quiet, same_bits, warnings_before_step_1, weights_of

import fitkit as fk
from fitkit.data.encoder import Encoder
from fitkit.feeds.choose import BatchSpec, source_of
from fitkit.parallel.devices import Devices

LARGE = np.linspace(0, 1, 10, dtype=np.float32)
MIDDLE = np.arange(7, dtype=np.float32) ** 2 / 10
SMALL = np.float32([1, -2, 4])
SETS = {"large": LARGE, "middle": MIDDLE, "ends": (SMALL, 2 * SMALL)}
UNEQUAL = r"x\['a'\] has 10 rows but x\['b'\] has 3 .* They need the same length"


def loss_at(level, x, y):
    return sum(((level - values) ** 2).mean() for values in (x["large"], x["middle"], y["ends"] - x["ends"]))


def distance(module, batch):
    return loss_at(module(batch.x["ends"])[0], batch.x, batch.y)


def compiled(objective=distance, **options):
    return fk.compile(Level(), objective=objective, optimizer="sgd", lr=0.1, **options)


def level_of(model):
    return float(model.predict(SMALL)[0])


def batches_of(data, spec, epochs=(1,), done=0):
    source = source_of(Encoder(), Devices(), "train", data, spec)
    batches = []
    for epoch in epochs:
        with closing(source.open(epoch, done, lambda rows: None)) as feed:
            while not feed.is_over:
                if feed.upcoming():
                    batches.append(feed.take(1, 1).batch(0))
    return batches


def numbered(epochs=(1,), done=0, **options):
    data = fk.Dataset({"large": np.arange(10), "middle": np.arange(7), "twin": np.arange(7), "small": np.arange(3)})
    batches = batches_of(data, BatchSpec(4, **{"seed": 0, **options}), epochs, done)
    return {name: [batch.x[name].tolist() for batch in batches] for name in data.x}


def plain_descent(steps):
    """Return the level after plain gradient descent, where each step is a list of weighted batches."""
    level = 0.0
    for batches in steps:
        means = [x["large"].mean() + x["middle"].mean() + (y["ends"] - x["ends"]).mean() for x, y in batches]
        level -= 0.1 * 2 * (3 * level - np.average(means, weights=[len(x["large"]) for x, _ in batches]))
    return level


def batches_in_order():
    """The batches of one epoch of SETS, with a batch size of 4 and no shuffling."""
    rows = [np.arange(0, 4), np.arange(4, 8), np.arange(8, 10)]
    return [({"large": LARGE[own], "middle": MIDDLE[own % 7], "ends": SMALL}, {"ends": 2 * SMALL}) for own in rows]


def test_an_epoch_is_one_pass_over_the_largest_set_and_a_small_set_comes_whole():
    rows = numbered()
    assert sorted(np.concatenate(rows["large"])) == list(range(10))
    assert rows["small"] == [[0, 1, 2]] * 3


def test_a_middle_set_goes_round_across_epochs_in_a_new_order_each_time():
    rounds = np.concatenate(numbered(epochs=range(1, 8))["middle"]).reshape(10, 7)
    assert (np.sort(rounds) == np.arange(7)).all()
    assert len({tuple(order) for order in rounds}) == 10


def test_sets_of_one_size_keep_their_rows_paired():
    rows = numbered()
    assert rows["middle"] == rows["twin"]


def test_a_pass_from_the_middle_of_an_epoch_gets_the_same_rows():
    assert numbered(epochs=[2], done=1) == {name: rows[1:] for name, rows in numbered(epochs=[2]).items()}


@pytest.mark.parametrize("accumulate", [1, 2])
@pytest.mark.parametrize("form", ["dict", "stream"])
def test_sets_train_as_a_plain_loop_does(form, accumulate):
    batches = batches_in_order()
    model = compiled(accumulate=accumulate)
    data = SETS if form == "dict" else fk.Stream(batches)
    quiet(model, data, batch_size=4, shuffle=False).fit(1)
    steps = [batches[start : start + accumulate] for start in range(0, 3, accumulate)]
    assert level_of(model) == pytest.approx(plain_descent(steps), rel=1e-5)


def test_a_streams_pair_may_differ_in_its_rows():
    model = compiled(lambda m, b: m(b.x).mean() + b.x.mean() + b.y.mean())
    assert model.evaluate(fk.Stream([(LARGE, SMALL)]))["loss"] == pytest.approx(1.5)


@pytest.mark.slow
def test_a_full_batch_fit_with_lbfgs_finds_the_minimum():
    model = fk.compile(Level(), objective=distance, optimizer=optax.lbfgs())
    history = quiet(model, SETS, batch_size=10).fit(3).history
    assert len(history.steps["loss"]) == 3
    assert level_of(model) == pytest.approx((LARGE.mean() + MIDDLE.mean() + SMALL.mean()) / 3, rel=1e-5)


def test_an_evaluation_is_exact_in_every_spelling():
    x = {"large": LARGE, "middle": MIDDLE, "ends": SMALL}
    y = {"ends": 2 * SMALL}
    model = compiled()
    expected = pytest.approx(loss_at(0, x, y))
    assert model.evaluate(SETS, batch_size=4)["loss"] == expected
    assert quiet(model, SETS, SETS, batch_size=4).evaluate()["loss"] == expected
    assert quiet(model, SETS, batch_size=4).evaluate((x, y))["loss"] == expected
    assert (
        quiet(model, SETS, {"near": SETS, "far": fk.Dataset(x, y)}, batch_size=4).evaluate("near")["loss"] == expected
    )
    assert quiet(model, fk.Stream(batches_in_order()), SETS, batch_size=4).evaluate()["loss"] == expected


def test_a_stopped_fit_resumes_bit_for_bit(tmp_path):
    whole, resumed = compiled(), compiled()
    quiet(whole, SETS, batch_size=4).fit(3)
    stopped = quiet(compiled(), SETS, batch_size=4, directory=tmp_path)
    stopped.fit(3, callbacks=[hook(4, on_interval=lambda run: stopped.stop())])
    assert stopped.state.step == 4
    quiet(resumed, SETS, batch_size=4, directory=tmp_path, if_exists="resume").fit(
        3, callbacks=[hook(4, on_interval=lambda run: None)]
    )
    assert same_bits(weights_of(whole.module), weights_of(resumed.module))


def test_phases_take_sets():
    model = fk.compile(Level(), phases={"only": fk.Phase(distance, trainable=nnx.Param, optimizer="sgd", lr=0.1)})
    quiet(model, SETS, batch_size=4, shuffle=False).fit(1)
    assert level_of(model) == pytest.approx(plain_descent([[batch] for batch in batches_in_order()]), rel=1e-5)


def test_a_linen_module_gets_its_weights_from_a_batch_of_sets():
    def both(module, batch):
        return module(batch.x["a"]).mean() + module(batch.x["b"]).mean()

    model = fk.compile(linen.Dense(1), objective=both)
    assert np.isfinite(model.evaluate({"a": LARGE[:, None], "b": SMALL[:, None]})["loss"])


@pytest.mark.slow
def test_the_diagnosis_of_a_nan_names_the_term():
    def with_a_log(module, batch):
        ends = jnp.log(batch.x["ends"]).mean()
        return distance(module, batch) + ends, {"ends": ends}

    with pytest.raises(fk.TrainingError, match=r"(?s)of the largest set.*its terms: 'ends'"):
        quiet(compiled(with_a_log), SETS, batch_size=10).fit(1)


def test_each_set_keeps_its_columns_and_classes():
    frame = pd.DataFrame({"u": LARGE, "v": -LARGE})
    labelled = fk.Dataset(frame[:3], ["b", "a", "b"], classes=["b", "a"])
    seen = compiled(lambda m, b: (m(b.x["all"]), {"u": b.x["all"][:, 0], "label": b.y["few"].mean()}))
    trainer = quiet(seen, {"all": frame, "few": labelled})
    scores = trainer.evaluate({"all": frame[["v", "u"]], "few": labelled})
    assert (scores["u"], scores["label"]) == pytest.approx((0.5, 1 / 3))


@pytest.mark.parametrize(
    "use",
    [
        lambda model, x: quiet(model, fk.Dataset(x)).fit(1),
        lambda model, x: quiet(model, fk.Stream([x])).fit(1),
        lambda model, x: model.predict(x),
        lambda model, x: model.predict(fk.Stream([x])),
        lambda model, x: model.get_preds(x),
        lambda model, x: fk.Dataset(x, LARGE),
        lambda model, x: fk.Dataset(x, weights=LARGE),
        lambda model, x: fk.Dataset(x).split(0.2),
    ],
)
def test_unequal_lengths_stay_refused_where_rows_must_match(use):
    with pytest.raises(fk.ShapeError, match=UNEQUAL):
        use(fk.compile(Level(), loss="mse"), {"a": LARGE, "b": SMALL})


@pytest.mark.parametrize(
    ("sets", "message"),
    [
        ({}, "needs sets by name"),
        ((LARGE, SMALL), "use a dict"),
        (fk.Stream([(LARGE, MIDDLE, SMALL)]), "use a dict"),
        ({"a": LARGE, "b": (SMALL, LARGE)}, "In the set 'b': x has 3 rows but y has 10"),
        ({"a": LARGE, "b": fk.Stream([SMALL])}, "whose batches are dicts"),
        ({"a": LARGE, "b": fk.Dataset(SMALL, weights=[1, 2, 3])}, "'b' has row weights"),
        ({"a": LARGE, "b": [[1.0], [1.0, 2.0]]}, "pad the rows"),
    ],
)
def test_sets_that_cannot_share_a_batch_are_refused(sets, message):
    with pytest.raises(fk.DataError, match=message):
        quiet(compiled(), sets).fit(1)


def test_augmenting_sets_is_refused():
    with pytest.raises(ValueError, match="Augment each one in the objective"):
        quiet(compiled(augment=[fk.augment.mixup()]), SETS).fit(1)


def test_nearly_equal_sizes_are_taken_for_a_slip():
    model = compiled(lambda m, b: m(b.x["image"]) - b.x["mask"].mean())
    (warning,) = warnings_before_step_1(model, fk.Dataset({"image": np.ones(100), "mask": np.ones(99)}))
    assert "their rows are not paired" in warning


def test_a_broadcast_within_any_set_is_told():
    model = compiled(lambda m, b: m(b.x["a"]).mean() + ((b.x["b"] - b.y["b"]) ** 2).mean())
    data = fk.Dataset({"a": LARGE, "b": SMALL[:, None]}, {"b": SMALL})
    assert "broadcast to (3, 3)" in warnings_before_step_1(model, data)[0]
