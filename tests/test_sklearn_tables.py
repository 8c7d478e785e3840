"""The estimators with no build function, which fit an ensemble of TableNets to a raw table."""

import pickle

import numpy as np
import pandas as pd
import polars as pl
import pytest
from flax import nnx
from sklearn.compose import make_column_transformer
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.utils.estimator_checks import check_estimator

import fitkit as fk
from fitkit.sklearn import Classifier, Regressor

SMALL = {"folds": 2, "epochs": 20, "build_params": {"hidden": (16,)}}


def homes(count=256, seed=0):
    """Return a frame with text, dates and gaps, and prices with a noise of 20,000."""
    random = np.random.default_rng(seed)
    area = random.uniform(40, 200, count)
    town = random.choice(["Ely", "Rye", None], count)
    sold = pd.Timestamp("2024-01-01") + pd.to_timedelta(random.integers(0, 5, count), "D")
    price = 2000 * area + 150_000 * (town == "Rye") + random.normal(0, 20_000, count)
    rooms = np.where(random.random(count) < 0.2, np.nan, random.integers(1, 6, count))
    return pd.DataFrame({"area": area, "town": town, "sold": sold, "rooms": rooms}), pd.Series(price, name="price")


@pytest.fixture(scope="module")
def classifier():
    x, price = homes()
    # scikit-learn sorts "Low" before "high", and a table does not.
    return Classifier(**SMALL).fit(x, np.where(price > 290_000, "high", "Low"))


def test_probabilities_are_in_the_order_of_the_classes(classifier):
    records = [{"area": area, "town": "Rye", "sold": "2024-01-02", "rooms": None} for area in (40, 200)]
    assert classifier.classes_.tolist() == ["Low", "high"]
    assert classifier.predict_proba(records).round().tolist() == [[1, 0], [0, 1]]
    assert classifier.predict(records).tolist() == classifier.model_.get_preds(records).decoded.tolist()


def test_columns_are_matched_by_name_in_any_frame(classifier):
    x, _ = homes(16, seed=1)
    reordered = pl.from_pandas(x[x.columns[::-1]])
    np.testing.assert_array_equal(classifier.predict_proba(reordered), classifier.predict_proba(x))
    with pytest.raises(fk.DataError, match="area"):
        classifier.predict(x.drop(columns="area"))


def test_a_pickle_predicts_the_same(classifier):
    x, _ = homes(16, seed=1)
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(classifier)).predict_proba(x), classifier.predict_proba(x))


def test_a_pickle_is_of_the_fit_even_if_parameters_were_set_since(classifier):
    x, _ = homes(16, seed=1)
    changed = pickle.loads(pickle.dumps(classifier)).set_params(build_params__hidden=(4,))
    again = pickle.loads(pickle.dumps(changed))
    assert again.build_params == {"hidden": (4,)}
    np.testing.assert_array_equal(again.predict_proba(x), classifier.predict_proba(x))


@pytest.mark.slow
def test_a_binary_loss_gets_one_logit_and_a_refit_with_build_keeps_no_table():
    x, price = homes()
    labels = np.where(price > 290_000, "high", "Low")
    classifier = Classifier(**SMALL, loss="binary_cross_entropy").fit(x, labels)
    assert classifier.score(x, labels) > 0.85
    classifier.set_params(build=nnx.Linear, build_params=None, loss=None, epochs=1).fit(x[["area"]] / 100, labels)
    assert not hasattr(classifier, "table_")


@pytest.mark.slow
@pytest.mark.parametrize("kind", [Classifier, Regressor])
def test_scikit_learns_own_checks(kind):
    exceptions = {"check_sample_weight_equivalence_on_dense_data": "Repeated rows fall into other batches and folds."}
    results = check_estimator(kind(**SMALL | {"epochs": 10}), expected_failed_checks=exceptions, on_fail=None)
    assert {result["check_name"]: result["exception"] for result in results if result["status"] == "failed"} == {}
    assert sum(result["status"] == "passed" for result in results) > 45


def test_two_spellings_of_a_label_are_refused():
    x, _ = homes(9)
    with pytest.raises(ValueError, match=r"'Yes'.*'yes'.*spellings of one class"):
        Classifier().fit(x, ["yes", "Yes", "no"] * 3)


def test_a_missing_target_is_refused_with_its_row():
    x, price = homes(9)
    with pytest.raises(ValueError, match="1 of 9 rows, first at row 4"):
        Regressor().fit(x, price.mask(price.index == 4))


def test_options_of_the_table_are_refused_beside_a_build_function():
    with pytest.raises(ValueError, match="no build function"):
        Regressor(lambda: None, ignore=["id"]).fit([[0.0], [1.0]], [0.0, 1.0])


@pytest.mark.slow
def test_the_defaults_come_near_the_noise_and_ship_as_onnx(tmp_path):
    import onnxruntime

    regressor = Regressor().fit(*homes(1000))
    x, price = homes(500, seed=1)
    predicted = regressor.predict(x)
    assert len(regressor.model_) == 5
    assert np.sqrt(np.mean((predicted - price) ** 2)) < 22_000

    regressor.model_.export(tmp_path / "homes.onnx", x)
    feeds = {name: x[[name]].to_numpy(np.float32) for name in ("area", "rooms")}
    feeds["town"] = x[["town"]].fillna("").to_numpy(object)
    feeds["sold"] = x[["sold"]].to_numpy("datetime64[s]").astype(np.int64)
    (served,) = onnxruntime.InferenceSession(tmp_path / "homes.onnx").run(None, feeds)
    np.testing.assert_allclose(served[:, 0], predicted, rtol=1e-4)


@pytest.mark.slow
def test_rows_of_weight_zero_change_nothing_that_is_learned_of_the_target():
    x, price = homes()
    counts = np.arange(len(x)) % 2
    regressor = Regressor(**SMALL | {"epochs": 50}).fit(x, price.where(counts == 1, -1e12), sample_weight=counts)
    assert regressor.score(*homes(seed=1)) > 0.85


@pytest.mark.slow
def test_a_grid_search_over_a_pipeline_regresses_on_a_target_of_two_values():
    x, price = homes()
    columns = make_column_transformer(("passthrough", ["area", "town"])).set_output(transform="pandas")
    search = GridSearchCV(make_pipeline(columns, Regressor(**SMALL)), {"regressor__lr": [1e-6, 3e-2]}, cv=2)
    search.fit(x, (price > 290_000).astype(int))
    assert search.best_params_ == {"regressor__lr": 3e-2}
    assert len(np.unique(search.predict(x))) > 100
