"""A model with an `fk.Table` takes raw frames everywhere."""

import jax
import numpy as np
import pandas as pd
import pytest
from flax import nnx
from helpers import hook, output_of, quiet

import fitkit as fk


def homes(rows=48, seed=0):
    generator = np.random.default_rng(seed)
    town = np.resize(["Ely", "Rye", "Wye"], rows)
    area = generator.normal(100, 20, rows)
    price = 2000 * area + 1e5 * (town == "Rye") + generator.normal(0, 1e4, rows)
    age = np.where(np.arange(rows) % 5, generator.normal(30, 9, rows), np.nan)
    return pd.DataFrame({"area": area, "town": town, "age": age, "price": price}, index=np.arange(rows) + 100)


TRAIN = homes()
VALID = homes(seed=1)


def compiled(table, **options):
    layer = nnx.Linear(table.width, table.outputs, rngs=nnx.Rngs(0))
    return fk.compile(layer, **{"loss": "mse", "lr": 0.1, "prepare": table, **options})


@pytest.fixture(scope="module")
def trainer():
    model = compiled(fk.Table(TRAIN, target="price"), metrics=["r2"])
    trainer = quiet(model, TRAIN, {"new": VALID}, batch_size=48)
    trainer.fit(80)
    return trainer


def test_a_price_in_dollars_is_learned_and_predicted_in_dollars(trainer):
    assert trainer.history["new_r2"][-1] > 0.9
    predictions = trainer.get_preds(VALID)
    assert predictions.index.equals(VALID.index)
    errors = predictions.decoded.ravel() - VALID["price"]
    for data in (VALID, "new", trainer.valid_data["new"]):
        assert trainer.evaluate(data)["loss"] == pytest.approx((errors**2).mean(), rel=1e-4)


def test_predict_takes_records_and_does_not_read_the_target(trainer):
    rows = VALID[:2].assign(price=[1.0, None])
    expected = trainer.model.predict(VALID[:2])
    np.testing.assert_array_equal(trainer.model.predict(rows), expected)
    np.testing.assert_array_equal(trainer.model.predict(rows.drop(columns="price").to_dict("records")), expected)


def test_importance_is_by_raw_column(trainer):
    importance = trainer.permutation_importance(VALID, repeats=2)
    assert set(importance) == {"area", "town", "age"}
    assert min(importance["town"], importance["area"]) > 10 * abs(importance["age"])


def test_a_frame_without_the_target_is_refused_for_training(trainer):
    with pytest.raises(fk.DataError, match="no target in train"):
        quiet(trainer.model, TRAIN.drop(columns="price"))


def test_a_loss_for_another_kind_of_target_is_refused():
    with pytest.raises(ValueError, match="is a quantity, but cross_entropy"):
        compiled(fk.Table(TRAIN, target="price"), loss="cross_entropy")
    with pytest.raises(ValueError, match=r"classes \[.*Ely.*mse is a regression loss"):
        compiled(fk.Table(TRAIN, target="town"))


def test_a_trainer_refuses_its_rows_once_the_model_has_loaded_another_table(trainer, tmp_path):
    trainer.model.save(tmp_path)
    other = quiet(compiled(fk.Table(VALID, target="price")), VALID)
    other.model.load(tmp_path)
    np.testing.assert_array_equal(other.model.predict(VALID[:2]), trainer.model.predict(VALID[:2]))
    with pytest.raises(fk.DataError, match="new Trainer"):
        other.fit(1)


@pytest.mark.parametrize("data", [TRAIN, (TRAIN[["town"]], TRAIN["price"]), (TRAIN[["age"]], TRAIN["price"])])
def test_a_raw_frame_without_prepare_points_to_table(data):
    with pytest.raises(fk.DataError, match=r"prepare=fk\.Table"):
        quiet(fk.compile(nnx.Linear(1, 1, rngs=nnx.Rngs(0)), loss="mse"), data)


def test_an_export_takes_the_stored_tables_rows(trainer, tmp_path):
    trainer.model.export(tmp_path / "model.jax", VALID)
    function = jax.export.deserialize(bytearray((tmp_path / "model.jax").read_bytes()))
    rows = fk.Table.load(tmp_path / "model.jax").transform(VALID[:2])
    np.testing.assert_allclose(function.call(rows), trainer.model.predict(VALID[:2]), rtol=1e-5)


@pytest.mark.slow
def test_a_resumed_table_net_gives_the_same_labels_in_a_new_process(tmp_path):
    def fit(directory, *callbacks):
        table = fk.Table(TRAIN, target="town")
        model = fk.compile(fk.nets.TableNet(table, hidden=(8,)), loss="cross_entropy", prepare=table)
        quiet(model, TRAIN, batch_size=16, directory=directory, if_exists="resume").fit(2, callbacks=callbacks)
        return model.get_preds(VALID[:3])

    fit(tmp_path / "run", hook(4, on_interval=lambda run: run.stop()))
    resumed = fit(tmp_path / "run")
    assert resumed.outputs.tobytes() == fit(tmp_path / "unbroken").outputs.tobytes()
    VALID[:3].drop(columns="town").to_csv(tmp_path / "rows", index=False)
    script = """
        import sys, pandas as pd, fitkit as fk
        model = fk.compile(fk.nets.TableNet(fk.Table.load(sys.argv[1]), hidden=(8,)), loss="cross_entropy")
        model.load(sys.argv[1])
        predictions = model.get_preds(pd.read_csv(sys.argv[2]))
        print(*predictions.decoded, *predictions.outputs.ravel().tolist())
    """
    printed = output_of(script, str(tmp_path / "run"), str(tmp_path / "rows")).split()
    assert printed[:3] == resumed.decoded.tolist()
    np.testing.assert_allclose(np.array(printed[3:], float), resumed.outputs.ravel(), atol=1e-5)


def with_target(labels):
    return TRAIN.assign(price=np.repeat(labels, len(TRAIN) // len(labels)))


@pytest.mark.parametrize("labels", [[1, 2, 3], ["high", "low"], [False, True]])
def test_a_module_that_was_trained_elsewhere_predicts_the_tables_own_labels(labels):
    model = compiled(fk.Table(with_target(labels), "price"), loss="cross_entropy")
    rows = TRAIN.drop(columns="price")
    expected = np.array(labels)[model.predict(rows).argmax(1)]
    np.testing.assert_array_equal(model.get_preds(rows).decoded, expected, strict=True)


def test_an_own_regression_loss_is_refused_on_a_rating_that_counts_as_classes():
    with pytest.raises(ValueError, match=r"classes \[1, 2, 3\].*regression loss.*make its column floats"):
        compiled(fk.Table(with_target([1, 2, 3]), "price"), loss=lambda outputs, y: (outputs - y) ** 2)


def test_an_own_loss_is_told_that_it_gets_positions_for_numbered_classes():
    with pytest.warns(UserWarning, match=r"classes \[-1, 1\].*positions, 0 to 1"):
        compiled(fk.Table(with_target([-1, 1]), "price"), loss=lambda outputs, y: jax.nn.relu(1 - outputs[:, 0] * y))


def test_a_positive_class_that_only_sorting_chose_is_told():
    rows = with_target(["fraud", "honest", "honest"])
    model = compiled(fk.Table(rows, "price"), loss="cross_entropy", metrics=["f1"])
    with pytest.warns(UserWarning, match="takes 'honest' as the positive class"):
        quiet(model, rows, batch_size=48).fit(1)


def test_periods_are_dates():
    months = pd.period_range("2020-01", periods=48, freq="M").repeat(2)[:48]
    as_periods, as_dates = TRAIN.assign(month=months), TRAIN.assign(month=months.to_timestamp())
    expected = fk.Table(as_dates, "price").transform(as_dates)
    np.testing.assert_array_equal(fk.Table(as_periods, "price").transform(as_periods), expected)


def test_a_spreadsheets_serial_dates_are_named_as_the_cause():
    table = fk.Table(TRAIN.assign(day=pd.date_range("2021-01-01", periods=48)), "price")
    with pytest.raises(fk.DataError, match='origin="1899-12-30"'):
        table.transform(TRAIN.assign(day=44357))


@pytest.mark.parametrize("records", [{"area": 50.0, "town": "Ely"}, [{"area": 50.0, "town": "Ely"}]])
def test_records_without_prepare_are_pointed_to_a_table(records):
    with pytest.raises(fk.DataError, match=r"prepare=fk\.Table"):
        fk.compile(nnx.Linear(2, 1, rngs=nnx.Rngs(0)), loss="mse").predict(records)
