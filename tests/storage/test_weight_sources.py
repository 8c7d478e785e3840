"""`load` takes mappings, files and folders of shards, and holds little more than the weights while it reads them."""

import json
import pickle

import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from helpers import output_of, same_bits, weights_of
from safetensors.numpy import save_file

import fitkit as fk
from fitkit.storage.weight_sources import open_weights

KERNEL = np.arange(6, dtype=np.float32).reshape(2, 3)
BIAS = np.array([1, 2, 3], np.float32)
FIRST = {"layers.0.kernel": KERNEL}
SECOND = {"layers.0.bias": BIAS}


def build():
    return nnx.Sequential(nnx.Linear(2, 3, rngs=nnx.Rngs(0)))


@pytest.fixture
def model():
    return fk.compile(build(), loss="mse")


def is_loaded(model):
    layer = model.module.layers[0]
    return layer.kernel[...].tolist() == KERNEL.tolist() and layer.bias[...].tolist() == BIAS.tolist()


def write_shards(folder, *shards, index):
    for number, shard in enumerate(shards):
        save_file(shard, folder / f"model-{number}.safetensors")
    if index:
        files = {name: f"model-{number}.safetensors" for number, shard in enumerate(shards) for name in shard}
        (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))


@pytest.mark.parametrize(
    "mapping",
    [
        FIRST | SECOND,
        {"layers": {0: {"kernel": jnp.asarray(KERNEL), "bias": BIAS.astype(np.float64)}}},
        {"layers": [{"kernel": KERNEL.astype(jnp.bfloat16), "bias": BIAS.tolist()}]},
    ],
)
def test_a_mapping_may_be_nested_and_hold_any_kind_of_array(model, mapping):
    model.load(mapping)
    assert is_loaded(model)
    assert model.module.layers[0].kernel.dtype == np.float32


def test_the_state_of_another_module_is_a_mapping(model):
    other = fk.compile(build(), loss="mse")
    other.load(FIRST | SECOND)
    model.load(nnx.state(other.module))
    assert is_loaded(model)


def test_the_model_shares_no_memory_with_the_mapping(model):
    mapping = {name: array.copy() for name, array in (FIRST | SECOND).items()}
    model.load(mapping)
    mapping["layers.0.kernel"][:] = 0
    assert is_loaded(model)


def test_text_in_a_mapping_is_refused(model):
    with pytest.raises(TypeError, match="'arch' in the mapping is a str"):
        model.load({"arch": "mlp", "model": FIRST})


def test_the_source_may_still_be_called_path(model, tmp_path):
    save_file(FIRST | SECOND, tmp_path / "m.safetensors")
    model.load(path=tmp_path / "m.safetensors")
    assert is_loaded(model)
    with pytest.raises(TypeError, match="needs a source"):
        model.load()


@pytest.mark.parametrize("index", [False, True])
def test_shards_fill_a_model_that_has_only_shapes(tmp_path, index):
    write_shards(tmp_path, FIRST, SECOND, index=index)
    model = fk.compile(nnx.eval_shape(build), loss="mse")
    model.load(tmp_path)
    assert is_loaded(model)


def test_a_mismatch_in_the_last_shard_changes_nothing(model, tmp_path):
    write_shards(tmp_path, FIRST, {"layers.0.bias": BIAS[:2]}, index=True)
    before = weights_of(model.module)
    with pytest.raises(fk.ShapeError, match=r"layers.0.bias: float32 \(2,\) stored"):
        model.load(tmp_path)
    assert same_bits(weights_of(model.module), before)


def test_a_shard_that_is_cut_short_or_gone_is_named(model, tmp_path):
    write_shards(tmp_path, FIRST, SECOND, index=True)
    last = tmp_path / "model-1.safetensors"
    last.write_bytes(last.read_bytes()[:-1])
    with pytest.raises(fk.CheckpointError, match=r"model-1.safetensors is damaged"):
        model.load(tmp_path)
    last.unlink()
    with pytest.raises(fk.CheckpointError, match=r"not beside it: 'model-1.safetensors'"):
        model.load(tmp_path)


def test_two_models_in_a_folder_are_not_taken_for_shards(model, tmp_path):
    write_shards(tmp_path, FIRST | SECOND, FIRST | SECOND, index=False)
    with pytest.raises(fk.CheckpointError, match="not shards of one model"):
        model.load(tmp_path)


def test_a_file_that_changes_after_its_header_was_read_is_refused(tmp_path):
    save_file(FIRST, tmp_path / "m.safetensors")
    arrays = open_weights(tmp_path / "m.safetensors")
    save_file(FIRST | SECOND, tmp_path / "m.safetensors")
    with pytest.raises(fk.CheckpointError, match="was changed"):
        arrays["layers.0.kernel"].read()


@pytest.mark.parametrize("name", ["m.pt", "m.pth", "pytorch_model.bin"])
def test_a_pickle_is_refused_with_how_to_convert_it(model, tmp_path, name):
    (tmp_path / name).write_bytes(pickle.dumps(FIRST))
    for source in (tmp_path / name, tmp_path):
        with pytest.raises(fk.CheckpointError, match="weights_only=True"):
            model.load(source)


PEAK = """
import pathlib, sys
import jax, numpy as np
from flax import nnx
import fitkit as fk

def memory(field):
    lines = pathlib.Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) * 1024 for line in lines if line.startswith(field))

def build(count):
    options = {"use_bias": False, "kernel_init": nnx.initializers.ones, "rngs": nnx.Rngs(0)}
    return nnx.Sequential(*[nnx.Linear(2048, 2048, **options) for _ in range(count)])

jax.block_until_ready(nnx.state(build(1)))  # What JAX needs for itself is not counted.
before = memory("VmRSS")
module = build(24) if sys.argv[2] == "real" else nnx.eval_shape(lambda: build(24))
jax.block_until_ready(nnx.state(module))
model = fk.compile(module, loss="mse")
model.load(sys.argv[1], layout="torch")
print((memory("VmHWM") - before) / (24 * 2048 * 2048 * 4))
assert all(layer.kernel[1, 0] == 1 and layer.kernel[0, 1] == 2048 for layer in module.layers)
"""


@pytest.mark.slow
def test_loading_needs_at_most_1_3_times_the_memory_of_the_weights(tmp_path):
    weight = np.arange(2048 * 2048, dtype=np.float32).reshape(2048, 2048)
    shards = [{f"{number}.weight": weight for number in range(first, first + 12)} for first in (0, 12)]
    write_shards(tmp_path, *shards, index=True)
    for kind in ("abstract", "real"):
        assert float(output_of(PEAK, tmp_path, kind)) < 1.3
