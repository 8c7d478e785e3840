"""An export is compared with `predict` before its file appears."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import Net, blobs, quiet

import fitkit as fk

X, Y = blobs(8)


def compiled(apply):
    return fk.compile(fk.Functional(apply, np.float32(2)), loss="mse", allow="batch_dependence")


def drifting():
    calls = itertools.count()
    return lambda w, x: x * w + next(calls)


@pytest.mark.parametrize(
    ("apply", "cause"),
    [
        (drifting(), "but predict gives"),
        (lambda w, x: x * w * len(x), "for 8 rows it returns"),
        (lambda w, x: x * w - x.sum(0) / len(x), "depends on the other rows"),
    ],
)
def test_a_mismatch_keeps_the_old_file_and_leaves_no_other(apply, cause, tmp_path):
    path = tmp_path / "model.jax"
    compiled(lambda w, x: x * w).export(path, X)
    before = path.read_bytes()
    with pytest.raises(fk.CheckpointError, match=f"was not written.*{cause}"):
        compiled(apply).export(path, X)
    assert list(tmp_path.iterdir()) == [path]
    assert path.read_bytes() == before


def test_a_model_that_mixes_rows_is_exported_and_served_with_no_padding(tmp_path):
    compiled(lambda w, x: x * w - x.mean(0)).export(tmp_path / "model.jax", X[:1])
    np.testing.assert_allclose(fk.load(tmp_path / "model.jax").predict(X[:5]), X[:5] * 2 - X[:5].mean(0), atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("count_of", [lambda x: x.shape[0], len])
def test_a_random_model_passes_the_check(count_of, tmp_path):
    sampler = compiled(lambda w, x, key: x * w + jax.random.normal(key, (3, count_of(x), 4)).mean(0))
    sampler.export(tmp_path / "model.jax", X)
    served = fk.load(tmp_path / "model.jax")
    np.testing.assert_allclose(served.predict(X[:1], batch_size=1), sampler.predict(X[:1], batch_size=1), atol=1e-5)


@pytest.mark.slow
def test_a_model_in_bfloat16_is_exported_with_its_averaged_weights(tmp_path):
    model = fk.compile(Net(), loss="cross_entropy", precision="bfloat16", ema=0.9, lr=0.1)
    quiet(model, (X, Y), batch_size=4).fit(3)
    model.export(tmp_path / "model.jax", X)
    np.testing.assert_allclose(fk.load(tmp_path / "model.jax").predict(X), model.predict(X), atol=0.02)


def test_outputs_that_are_not_finite_pass_the_check(tmp_path):
    compiled(lambda w, x: jnp.log(jnp.round(x * w))).export(tmp_path / "model.jax", X)
    with np.errstate(all="ignore"):
        np.testing.assert_allclose(fk.load(tmp_path / "model.jax").predict(X), np.log(np.round(X * 2)), atol=1e-5)


def test_a_channel_that_is_lost_by_rounding_before_it_is_standardized_is_told(tmp_path):
    x = X.astype(float) * 1000 + np.array([0, 1e9, 0, 0])
    model = fk.compile(fk.Functional(lambda w, x: x * w, np.float32(2)), loss="mse", prepare=fk.Standardize(x))
    with pytest.warns(fk.FitWarning, match="float32 lacks the precision"):
        model.export(tmp_path / "model.jax", x)
