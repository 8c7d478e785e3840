"""Compiled programs that are kept from one process to the next."""

import json
import os
import subprocess
import sys
import warnings
import zlib

import jax
import numpy as np
import pytest

import fitkit as fk
from fitkit.runtime import disk_cache
from fitkit.runtime.disk_cache import CacheFolder

FIT = """
import json, jax, numpy as np, fitkit as fk
from flax import nnx

events = []
jax.monitoring.register_event_listener(lambda event, **_: events.append(event.split("/")[-1]))
x = np.random.default_rng(0).standard_normal((16, 6, 2), np.float32)
net = nnx.Conv(2, 1, 3, kernel_init=nnx.initializers.ones, rngs=nnx.Rngs(0))
model = fk.compile(net, loss="mse")
fk.Trainer(model, (x, x[..., :1]), batch_size=8, shuffle=False).fit(2)
weights = np.asarray(net.kernel[...]).tobytes().hex()
print(json.dumps({"weights": weights, "read": events.count("cache_hits"), "written": events.count("cache_misses")}))
"""


@pytest.fixture
def point_cache_at(monkeypatch):
    """A function that sets the variable. Each call opens the folder anew, as a new process would."""

    def point_at(folder):
        for setting in ("", str(folder)):
            monkeypatch.setenv(disk_cache.VARIABLE, setting)
            disk_cache.follow_environment()

    yield point_at
    point_at("")


def times(factor, **compiler_options):
    """Compile a new function that closes over `factor`, and return its result for 2."""
    x = np.float32(2)
    return float(jax.jit(lambda x: x * factor).lower(x).compile(compiler_options)(x))


def entries(folder):
    return sorted(folder.rglob("*-cache"))


def start_fit(folder):
    environment = {**os.environ, disk_cache.VARIABLE: str(folder)}
    return subprocess.Popen([sys.executable, "-c", FIT], env=environment, stdout=subprocess.PIPE, text=True)


def outcome(process):
    output, _ = process.communicate()
    assert process.returncode == 0
    return json.loads(output.splitlines()[-1])


def test_a_whole_entry_is_used_again(tmp_path, point_cache_at):
    point_cache_at(tmp_path)
    times(3.0)
    (entry,) = entries(tmp_path)
    os.utime(entry, (1, 1))
    point_cache_at(tmp_path)
    assert times(3.0) == 6
    assert entries(tmp_path) == [entry] and entry.stat().st_mtime == 1


def test_other_constants_and_options_get_their_own_entries(tmp_path, point_cache_at):
    point_cache_at(tmp_path)
    assert [times(3.0), times(4.0), times(3.0, xla_cpu_enable_fast_math=True)] == [6, 8, 6]
    assert len(entries(tmp_path)) == 3


def test_another_number_of_threads_gets_its_own_folder(tmp_path, point_cache_at, monkeypatch):
    point_cache_at(tmp_path)
    monkeypatch.setenv("NPROC", "77")
    point_cache_at(tmp_path)
    assert len(list(tmp_path.iterdir())) == 2


@pytest.mark.parametrize("damage", ["flipped", "cut", "emptied", "swapped"])
def test_a_damaged_entry_is_compiled_again_and_repaired(tmp_path, point_cache_at, damage):
    point_cache_at(tmp_path)
    times(3.0)
    (entry,) = entries(tmp_path)
    times(4.0)
    (other,) = set(entries(tmp_path)) - {entry}
    content = entry.read_bytes()
    flipped = content[:500] + bytes([content[500] ^ 1]) + content[501:]
    damaged = {"flipped": flipped, "cut": content[:-9], "emptied": b"", "swapped": other.read_bytes()}[damage]
    entry.write_bytes(damaged)

    point_cache_at(tmp_path)
    with warnings.catch_warnings(action="error"):
        assert times(3.0) == 6
    point_cache_at(tmp_path)
    assert entry.read_bytes() != damaged


def test_a_half_written_entry_gets_no_checksum(tmp_path):
    content = zlib.compress(bytes(range(256)))
    (tmp_path / "whole-cache").write_bytes(content)
    (tmp_path / "half-cache").write_bytes(content[:100])
    CacheFolder(tmp_path).add_checksums()
    CacheFolder(tmp_path).clean()
    assert entries(tmp_path) == [tmp_path / "whole-cache"]


def test_a_full_folder_loses_its_oldest_entries_and_no_other_file(tmp_path):
    content = zlib.compress(b"a program")
    (tmp_path / "notes.txt").write_text("mine")
    for age, name in enumerate("bca"):
        (tmp_path / f"{name}-cache").write_bytes(content)
        os.utime(tmp_path / f"{name}-cache", (100 - age, 100 - age))
    CacheFolder(tmp_path).add_checksums()
    CacheFolder(tmp_path).clean(most_bytes=2 * len(content))
    assert sorted(path.name[0] for path in tmp_path.iterdir()) == ["b", "b", "c", "c", "n"]


def test_a_folder_that_cannot_be_written_is_told_once(tmp_path, point_cache_at):
    (tmp_path / "file").touch()
    with pytest.warns(fk.FitWarning, match="cannot be written") as told:
        point_cache_at(tmp_path / "file" / "cache")
        disk_cache.follow_environment()
        assert times(3.0) == 6
    assert len(told) == 1


def test_the_folder_that_jax_was_given_is_left_in_charge(tmp_path, point_cache_at):
    jax.config.update("jax_compilation_cache_dir", str(tmp_path / "theirs"))
    try:
        with pytest.warns(fk.FitWarning, match="is ignored"):
            point_cache_at(tmp_path / "ours")
        assert jax.config.values["jax_compilation_cache_dir"] == str(tmp_path / "theirs")
    finally:
        jax.config.update("jax_compilation_cache_dir", None)


def test_unsetting_the_variable_turns_the_cache_off(tmp_path, point_cache_at):
    point_cache_at(tmp_path)
    times(3.0)
    point_cache_at("")
    times(4.0)
    assert len(entries(tmp_path)) == 1


@pytest.mark.slow
def test_processes_share_a_folder_and_train_as_without_it(tmp_path):
    at_once = [start_fit(tmp_path), start_fit(tmp_path), start_fit("")]
    first, second, uncached = (outcome(process) for process in at_once)
    warm = outcome(start_fit(tmp_path))
    assert first["weights"] == second["weights"] == warm["weights"] == uncached["weights"]
    assert warm["read"] > 0 and warm["written"] == 0
    assert uncached["read"] == uncached["written"] == 0
