import copy

import numpy as np
import pytest
from flax import linen, nnx
from helpers import blobs
from sklearn.base import clone
from sklearn.datasets import load_diabetes, load_iris
from sklearn.model_selection import GridSearchCV, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import check_estimator

import fitkit as fk
from fitkit.losses import CrossEntropy
from fitkit.sklearn import Classifier, Regressor

REASON = "A row that is repeated falls into other batches than one with a larger weight, so the fits differ."


def build(features, outputs, rngs, width=16):
    return nnx.Sequential(nnx.Linear(features, width, rngs=rngs), nnx.relu, nnx.Linear(width, outputs, rngs=rngs))


@pytest.mark.slow
@pytest.mark.parametrize("kind", [Classifier, Regressor])
def test_scikit_learns_own_checks(kind):
    exceptions = {"check_sample_weight_equivalence_on_dense_data": REASON}
    results = check_estimator(kind(build, epochs=20, lr=0.03), expected_failed_checks=exceptions, on_fail=None)
    assert {result["check_name"]: result["exception"] for result in results if result["status"] == "failed"} == {}
    assert sum(result["status"] == "passed" for result in results) > 50


def test_a_grid_search_over_a_pipeline():
    x, y = load_iris(return_X_y=True, as_frame=True)
    grid = {"classifier__lr": [1e-6, 3e-2], "classifier__build_params": [{"width": 8}]}
    search = GridSearchCV(make_pipeline(StandardScaler(), Classifier(build)), grid, cv=2).fit(
        x, y.map("kind {}".format)
    )
    assert (search.best_params_["classifier__lr"], search.best_score_ > 0.9) == (3e-2, True)
    assert search.predict(x[:1]).tolist() == ["kind 0"]


def test_class_weights_go_by_the_users_labels():
    x, y = np.zeros((30, 2)), np.arange(30) % 3 + 1
    assert set(Classifier(build, loss=CrossEntropy(class_weight={1: 100})).fit(x, y).predict(x)) == {1}


def linen_regressor():
    return Regressor(lambda features, outputs: linen.Dense(outputs), patience=5)


def test_a_linen_regressor_cross_validates():
    x, y = load_diabetes(return_X_y=True)
    assert cross_val_score(make_pipeline(StandardScaler(), linen_regressor()), x, y, cv=2).mean() > 0.4


def test_a_copy_of_a_linen_regressor_predicts_the_same():
    x, y = load_diabetes(return_X_y=True)
    regressor = linen_regressor()
    np.testing.assert_array_equal(copy.deepcopy(regressor.fit(x, y)).predict(x), regressor.predict(x))


def embedding(features, outputs, rngs):
    return nnx.Sequential(nnx.Embed(4, outputs, rngs=rngs), lambda vectors: vectors.sum(1))


@pytest.mark.parametrize("dtype", [int, float])  # An OrdinalEncoder gives floats.
def test_ids_reach_an_embedding_as_integers(dtype):
    ids = np.arange(4, dtype=dtype)[:, None]
    classifier = Classifier(embedding, epochs=10, lr=0.5).fit(ids, list("abba"))
    assert copy.deepcopy(classifier).predict(ids).tolist() == list("abba")
    with pytest.raises(ValueError, match="fractions"):
        classifier.predict(ids + 0.5)


def test_a_grid_can_name_one_of_the_build_params():
    given = {"width": 4}
    classifier = Classifier(build, build_params=given).set_params(build_params__width=8, epochs=3)
    assert (classifier.get_params()["build_params__width"], classifier.epochs, given) == (8, 3, {"width": 4})
    assert clone(Classifier(build).set_params(build_params__width=2)).build_params == {"width": 2}


def test_a_refused_fit_leaves_the_earlier_one_in_place():
    ids = np.arange(4)[:, None]
    classifier = Classifier(embedding, epochs=10, lr=0.5).fit(ids, list("abba"))
    with pytest.raises(ValueError, match="weight is zero"):
        classifier.fit(ids, list("cddc"), sample_weight=0)
    assert classifier.predict(ids).tolist() == list("abba")


X = np.random.default_rng(0).normal(size=(32, 3))


@pytest.mark.slow
@pytest.mark.parametrize("build", [nnx.Linear, lambda n_classes: linen.Dense(n_classes), lambda: linen.Dense(5)])
def test_there_is_a_probability_for_each_class(build):
    probabilities = Classifier(build, epochs=1).fit(X, X[:, 0] > 0).predict_proba(X)
    assert probabilities.shape == (32, 2)
    np.testing.assert_allclose(probabilities.sum(1), 1, rtol=1e-5)


@pytest.mark.slow
def test_a_layer_that_two_fits_share_is_told():
    layer = nnx.Linear(3, 1, rngs=nnx.Rngs(0))
    regressor = Regressor(lambda: nnx.Sequential(layer), epochs=1).fit(X, X[:, 0])
    with pytest.warns(fk.FitWarning, match="an earlier fit"):
        clone(regressor).fit(X, X[:, 0])


@pytest.mark.slow
def test_targets_of_weight_0_do_not_set_the_scale():
    y = np.append(X[1:, 0], -9999).astype(np.float16)
    regressor = Regressor(nnx.Linear, epochs=1).fit(X, y, sample_weight=y > -9000)
    assert regressor.y_scale_ == pytest.approx(X[1:, 0].std(), rel=1e-2)


@pytest.mark.slow
def test_a_regressor_that_cannot_go_below_the_mean_is_told():
    regressor = Regressor(lambda rngs: nnx.Sequential(nnx.Linear(3, 1, rngs=rngs), nnx.relu), epochs=1)
    with pytest.warns(fk.FitWarning, match="stop at 0"):
        regressor.fit(X, X[:, 0] + 100).predict(X)


@pytest.mark.slow
def test_ignore_index_goes_by_the_users_labels():
    y = np.array([-1] * 24 + [1] * 6 + [2] * 2)
    classifier = Classifier(nnx.Linear, loss=CrossEntropy(ignore_index=-1), lr=0.1).fit(0 * X, y)
    assert set(classifier.predict(0 * X)) == {1}


def test_an_estimator_passes_on_what_is_allowed():
    def build(features, classes, rngs):
        return nnx.Sequential(nnx.Linear(features, classes, rngs=rngs), nnx.softmax)

    with pytest.raises(fk.FitWarning, match="ends in a softmax"):
        Classifier(build, epochs=1).fit(*blobs(8))
    assert Classifier(build, epochs=1, allow="squashed_outputs").fit(*blobs(8)).history_.epochs == [1]
