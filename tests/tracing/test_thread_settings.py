"""Settings that hold in the caller's thread alone hold in fitkit's threads too."""

import jax
import numpy as np
import pytest
from helpers import Identity

import fitkit as fk
from fitkit.runtime.compiler import Compiler


def test_a_float64_memory_map_keeps_its_precision(tmp_path):
    np.save(tmp_path / "x.npy", np.full(4, 1 + 1e-12))
    with jax.enable_x64(True):
        scores = fk.compile(Identity(), loss="mae").evaluate((np.load(tmp_path / "x.npy", "r"), np.ones(4)))
    assert scores["loss"] == pytest.approx(1e-12, rel=1e-3, abs=0)


def test_a_loader_runs_under_the_callers_settings():
    seen = []

    def batches():
        for _ in range(3):
            seen.append((jax.config.jax_default_prng_impl, np.geterr()["under"]))
            yield np.zeros(2), np.zeros(2)

    with jax.default_prng_impl("rbg"), np.errstate(under="warn"):
        fk.compile(Identity(), loss="mae").evaluate(fk.Stream(batches))
    assert seen == [("rbg", "warn")] * 3


def test_each_compilation_runs_under_the_settings_of_its_own_caller():
    def settings():
        return jax.config.values["jax_default_matmul_precision"], jax.sharding.get_mesh().axis_names

    compiler = Compiler()
    with jax.default_matmul_precision("highest"), jax.set_mesh(jax.sharding.Mesh(jax.devices()[:1], ("rows",))):
        first = compiler.submit(settings)
    second = compiler.submit(settings)
    assert (first.result(), second.result()) == (("highest", ("rows",)), (None, ()))
