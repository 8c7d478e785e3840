import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from flax import nnx
from helpers import Identity, Net, blobs, net_trainer, output_of, quiet, same_bits, weights_of
from safetensors.numpy import load_file, save_file

import fitkit as fk


def fresh(**options):
    return fk.compile(Net(0.3, seed=9, **options), loss="cross_entropy")


def test_a_saved_model_comes_back_whole(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    trainer = net_trainer(0.3)
    model = fresh()
    trainer.model.save("deep/model")
    trainer.fit(1)
    trainer.model.save("deep/model")
    model.load("deep/model")
    assert same_bits(weights_of(model.module), weights_of(trainer.model.module))
    assert np.array_equal(model.module(blobs()[0]), trainer.model.module(blobs()[0]))  # The same dropout mask.
    assert [path.name for path in (tmp_path / "deep").iterdir()] == ["model"]


def test_a_loaded_model_knows_the_names_in_its_training_data(tmp_path):
    model = fk.compile(Identity(), loss="cross_entropy")
    x = pd.DataFrame(np.zeros((3, 2)), columns=["a", "b"])
    quiet(model, (x, ["dog", "cat", "dog"]), directory=tmp_path / "run").fit(1)
    model.save(tmp_path)
    for path in (tmp_path, tmp_path / "run"):
        loaded = fk.compile(Identity(), loss="cross_entropy")
        loaded.load(path)
        assert loaded.get_preds(pd.DataFrame({"b": [0.8], "a": [0.2]})).decoded.tolist() == ["dog"]


def test_a_model_saved_into_its_runs_directory_comes_back(tmp_path):
    trainer = net_trainer(0.3, directory=tmp_path)
    model = fresh()
    trainer.fit(1)
    trainer.model.module.head.bias[...] = jnp.full(3, 5.0)
    trainer.model.save(tmp_path)
    model.load(tmp_path)
    assert model.module.head.bias[0] == 5
    model.load(tmp_path, which="last")
    assert model.module.head.bias[0] != 5


def test_a_mismatch_changes_nothing_unless_part_is_asked_for(tmp_path):
    source = net_trainer().model
    model = fresh(classes=5)
    source.save(tmp_path / "model")
    before = weights_of(model.module)
    with pytest.raises(fk.ShapeError, match=r"head.kernel: float32 \(8, 3\) stored, but float32 \(8, 5\)"):
        model.load(tmp_path / "model")
    assert same_bits(before, weights_of(model.module))
    assert set(model.load(tmp_path / "model", strict=False).skipped) == {"head.bias", "head.kernel"}
    assert np.array_equal(model.module.first.kernel[...], source.module.first.kernel[...])


def linear(dtype=jnp.float32):
    return fk.compile(nnx.Linear(2, 3, param_dtype=dtype, rngs=nnx.Rngs(0)), loss="mse")


@pytest.fixture
def plain_file(tmp_path):
    """A safetensors file for `linear` that fitkit did not write."""
    save_file({"kernel": np.full((2, 3), 7, np.float32), "bias": np.ones(3, np.float32)}, tmp_path / "theirs")
    return tmp_path / "theirs"


def test_weights_make_a_round_trip_through_plain_safetensors(plain_file, tmp_path):
    model = linear()
    model.load(plain_file)
    model.save(tmp_path / "ours")
    assert load_file(tmp_path / "ours")["kernel"].tolist() == [[7] * 3] * 2


def test_weights_do_not_load_into_a_narrower_dtype(tmp_path):
    linear().save(tmp_path / "model")
    with pytest.raises(fk.ShapeError, match="bfloat16"):
        linear(jnp.bfloat16).load(tmp_path / "model")


def test_weights_load_into_a_wider_dtype(plain_file, tmp_path):
    half = linear(jnp.bfloat16)
    half.save(tmp_path / "model")
    full = linear()
    full.load(plain_file)
    full.load(tmp_path / "model")
    assert np.array_equal(full.module.kernel[...], half.module.kernel[...])


def test_a_foreign_file_is_never_written_over(plain_file):
    model = linear()
    with pytest.raises(FileExistsError):
        model.save(plain_file)
    with pytest.raises(FileExistsError):
        model.export(plain_file, np.zeros((1, 2)))


@pytest.fixture
def saved_file(tmp_path):
    fresh().save(tmp_path / "model")
    return tmp_path / "model"


def test_a_model_with_a_flipped_bit_is_refused(saved_file):
    model = fresh()
    whole = saved_file.read_bytes()
    generator = np.random.default_rng(0)
    for index in generator.integers(len(whole), size=200):
        damaged = bytearray(whole)
        damaged[index] ^= 1 << int(generator.integers(8))
        saved_file.write_bytes(damaged)
        with pytest.raises(fk.CheckpointError):
            model.load(saved_file)


def test_a_model_that_is_cut_off_is_refused(saved_file):
    saved_file.write_bytes(saved_file.read_bytes()[:-5])
    with pytest.raises(fk.CheckpointError, match="damaged"):
        fresh().load(saved_file)


def test_a_newer_model_is_refused(saved_file):
    whole = saved_file.read_bytes()
    saved_file.write_bytes(whole.replace(rb"version\": 1, \"classes", rb"version\": 3, \"classes"))
    with pytest.raises(fk.CheckpointError, match="Upgrade"):
        fresh().load(saved_file)


def test_an_export_runs_on_any_batch_without_fitkit_or_flax(tmp_path):
    trainer = net_trainer(0.3)
    x, _ = blobs(7)
    trainer.fit(1)
    needs_len = fk.compile(nnx.Sequential(trainer.model.module, lambda h: h.reshape(len(h), -1)), loss="mse")
    for _ in range(2):
        trainer.model.export(tmp_path / "a", x[:3])
    needs_len.export(tmp_path / "b", x)
    np.savez(tmp_path / "data", x=x, expected=trainer.model.predict(x))
    script = """
        import pathlib, sys
        sys.modules["fitkit"] = sys.modules["flax"] = None
        import jax, numpy as np
        data = np.load("data.npz")
        for name in "ab":
            function = jax.export.deserialize(pathlib.Path(name).read_bytes())
            for rows in (1, 7):
                np.testing.assert_allclose(function.call(data["x"][:rows]), data["expected"][:rows], atol=1e-5)
        print(function.fun_name)
    """
    assert jax.__version__.replace(".", "_") in output_of(script, cwd=tmp_path)
