import json
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import onnx
import onnxruntime
import pandas as pd
import pytest
from flax import nnx
from helpers import ROOT

import fitkit as fk
from fitkit.shipping.onnx.export import refuse_too_many_weights

STORED = ROOT / "tests" / "stored" / "onnx-v1"


def functional(apply, loss="mse", **options):
    return fk.compile(fk.Functional(apply, {"w": jnp.array([0.5, -2.0, 1.0])}), loss=loss, **options)


def linear_on(table, seed=0):
    loss = "mse" if table.classes is None else "cross_entropy"
    return fk.compile(nnx.Linear(table.width, table.outputs, rngs=nnx.Rngs(seed)), loss=loss, prepare=table)


def session_of(model, x, folder):
    model.export(folder / "m.onnx", x)
    onnx.checker.check_model(folder / "m.onnx", full_check=True)
    return onnxruntime.InferenceSession(folder / "m.onnx")


def metadata_of(session):
    return {key: json.loads(text) for key, text in session.get_modelmeta().custom_metadata_map.items()}


def signature_of(values):
    return [(value.name, value.type, value.shape) for value in values]


def homes(count, seed=0):
    generator = np.random.default_rng(seed)
    frame = pd.DataFrame(
        {
            "area": np.where(np.arange(count) % 9 == 4, np.nan, generator.integers(30, 200, count)),
            "town": generator.choice(["Ely", "Rye", "St Ives"], count),
            "sold": generator.integers(-1e8, 1e9, count).astype("datetime64[s]"),
        }
    )
    return frame.assign(price=generator.normal(3e5, 5e4, count), size=generator.choice(["big", "mid", "small"], count))


def feeds_of(frame):
    return {
        "area": frame[["area"]].to_numpy(np.float32),
        "town": frame[["town"]].to_numpy(object),
        "sold": frame[["sold"]].to_numpy("datetime64[s]").astype(np.int64),
    }


def rows(*shape):
    return np.random.default_rng(0).normal(size=shape).astype(np.float32)


@pytest.fixture(scope="module")
def priced(tmp_path_factory):
    folder = tmp_path_factory.mktemp("priced")
    model = linear_on(fk.Table(homes(60), "price", ignore="size"))
    return model, session_of(model, homes(2), folder), folder / "m.onnx"


def test_a_table_gives_an_input_for_each_raw_column(priced):
    assert signature_of(priced[1].get_inputs()) == [
        ("area", "tensor(float)", ["rows", 1]),
        ("town", "tensor(string)", ["rows", 1]),
        ("sold", "tensor(int64)", ["rows", 1]),
    ]


@pytest.mark.parametrize("count", [1, 77])
def test_raw_rows_give_the_targets_units(priced, count):
    model, session, _ = priced
    new = homes(count, seed=1)
    np.testing.assert_allclose(session.run(None, feeds_of(new))[0], model.predict(new), rtol=1e-5)


def test_the_table_can_be_loaded_from_the_file(priced):
    assert repr(fk.Table.load(priced[2])) == repr(fk.Table(homes(60), "price", ignore="size"))


def test_the_file_runs_without_jax_and_fitkit(priced):
    model, _, path = priced
    script = """
import sys, numpy as np, onnxruntime
row = {"area": np.float32([[80]]), "town": np.array([[" st ives"]]), "sold": np.int64([[86400]])}
print(onnxruntime.InferenceSession("m.onnx").run(None, row)[0].item())
assert not {"jax", "fitkit"} & set(sys.modules)
"""
    done = subprocess.run([sys.executable, "-c", script], cwd=path.parent, capture_output=True, text=True, check=True)
    expected = model.predict({"area": 80, "town": "St Ives", "sold": "1970-01-02"})
    assert float(done.stdout) == pytest.approx(expected.item(), rel=1e-5)


def test_an_ensembles_tables_share_the_raw_inputs(tmp_path):
    frames = [homes(40), homes(40, seed=1).assign(town="Ely")]
    ensemble = fk.Ensemble([linear_on(fk.Table(own, "size", ignore="price"), seed) for seed, own in enumerate(frames)])
    session = session_of(ensemble, homes(3), tmp_path)
    new = homes(20, seed=2)
    np.testing.assert_allclose(session.run(None, feeds_of(new))[0], ensemble.predict(new), atol=1e-4)
    metadata = metadata_of(session)
    assert (metadata["columns"], metadata["classes"]) == (["area", "town", "sold"], ["big", "mid", "small"])
    assert (metadata["task"], metadata["meaning"], metadata["fitkit"]["version"]) == ("multiclass", "logits", 1)


def test_tables_that_need_two_types_for_a_column_are_refused(tmp_path):
    frames = [{"c": values, "y": [0.1, 0.7, 0.2]} for values in ([1.0, 2.0, 2.0], ["1", "x", "x"])]
    ensemble = fk.Ensemble([linear_on(fk.Table(frame, "y")) for frame in frames])
    with pytest.raises(fk.DataError, match="take the column 'c' as a category and as a number"):
        ensemble.export(tmp_path / "m.onnx", {"c": [1.0]})


def test_columns_keep_names_that_the_graph_would_use(tmp_path):
    names = ["output", "_constant_0", "rows", "größe (m²)\n", 7, ""]
    frame = pd.DataFrame(rows(9, 7), columns=[*names, "y"])
    model = linear_on(fk.Table(frame, "y", allow="target_leak"))
    session = session_of(model, (frame, frame["y"]), tmp_path)
    inputs = [value.name for value in session.get_inputs()]
    assert inputs == [*names[:4], "7", "unnamed"]
    feeds = {own: frame[[name]].to_numpy() for own, name in zip(inputs, names, strict=True)}
    np.testing.assert_allclose(session.run(None, feeds)[0], model.predict(frame), atol=1e-4)


def test_standardize_is_inside_the_graph(tmp_path):
    series = rows(50, 4, 3) * 20 + 300
    prepare = fk.Standardize((series, series[:, 0, 0] * 10))
    model = functional(lambda params, x: x.mean(1) @ params["w"], prepare=prepare)
    session = session_of(model, series[:1], tmp_path)
    assert signature_of(session.get_inputs()) == [("x", "tensor(float)", ["rows", 4, 3])]
    np.testing.assert_allclose(session.run(None, {"x": series})[0], model.predict(series), rtol=1e-5)


def test_dicts_name_the_inputs_and_outputs(tmp_path):
    def apply(params, x):
        return {"kind": x["image"].mean((1, 2)) / 255, "score": jnp.take(params["w"], x["tokens"], axis=0).sum(1)}

    model = functional(apply, loss={"kind": "cross_entropy", "score": "mse"})
    x = {"tokens": np.arange(36).reshape(9, 4) % 3, "image": np.arange(108, dtype=np.uint8).reshape(9, 2, 2, 3)}
    session = session_of(model, {name: own[:2] for name, own in x.items()}, tmp_path)
    assert {value.name: value.type for value in session.get_inputs()} == {
        "image": "tensor(uint8)",
        "tokens": "tensor(int64)",
    }
    for name, expected in model.predict(x).items():
        np.testing.assert_allclose(session.run([name], x)[0], expected, atol=1e-4)
    assert metadata_of(session)["meaning"] == {"kind": "logits", "score": "values"}
    with pytest.raises(Exception, match="The input 'tokens' must be from -3 to 2"):
        session.run(None, {**x, "tokens": x["tokens"] + 2**32})


def test_tuples_are_numbered(tmp_path):
    model = functional(lambda params, *x: tuple(own * params["w"] for own in jax.tree.leaves(x)), loss=["mse", "mse"])
    session = session_of(model, (rows(2, 3), rows(2, 3) + 1), tmp_path)
    assert [value.name for value in session.get_inputs()] == ["x_0", "x_1"]
    (found,) = session.run(["output_1"], {"x_0": np.zeros((1, 3), np.float32), "x_1": np.ones((1, 3), np.float32)})
    assert found.tolist() == [[0.5, -2.0, 1.0]]


def test_a_model_that_calls_len_takes_any_number_of_rows(tmp_path):
    model = functional(lambda params, x: x.reshape(len(x), -1) @ params["w"])
    (found,) = session_of(model, rows(2, 3, 1), tmp_path).run(None, {"x": rows(40, 3, 1)})
    np.testing.assert_allclose(found, rows(40, 3) @ [0.5, -2.0, 1.0], atol=1e-4)


def test_an_export_that_differs_from_predict_leaves_the_earlier_file(tmp_path):
    path = tmp_path / "m.onnx"
    for _ in range(2):
        functional(lambda params, x: x @ params["w"]).export(path, rows(2, 3))
    before = path.read_bytes()
    noise = np.random.default_rng(0)
    with pytest.raises(fk.CheckpointError, match="does not give what predict gives"):
        functional(lambda params, x: x @ params["w"] + noise.normal()).export(path, rows(2, 3))
    assert [own.read_bytes() for own in tmp_path.iterdir()] == [before]


def test_the_onnx_file_of_another_tool_is_not_replaced(tmp_path):
    theirs = onnx.load(STORED / "homes.onnx")
    theirs.producer_name = "pytorch"
    onnx.save(theirs, tmp_path / "m.onnx")
    with pytest.raises(FileExistsError, match="is not an export of fitkit's"):
        functional(lambda params, x: x @ params["w"]).export(tmp_path / "m.onnx", rows(2, 3))
    assert onnx.load(tmp_path / "m.onnx") == theirs


def test_weights_past_two_gibibytes_are_refused_by_their_size_in_float32():
    refuse_too_many_weights(Path("m.onnx"), [jax.ShapeDtypeStruct((2**28,), jnp.float32)])
    with pytest.raises(fk.CheckpointError, match=r"take 3\.00 GiB .* must be under 2 GiB"):
        refuse_too_many_weights(Path("m.onnx"), [jax.ShapeDtypeStruct((3, 2**28), jnp.bfloat16)])


def test_the_stored_file_still_opens():
    expected = json.loads((STORED / "expected.json").read_text())
    session = onnxruntime.InferenceSession(STORED / "homes.onnx")
    row = {"area": np.float32([[80]]), "town": np.array([["Rye"]]), "sold": np.int64([[86400]])}
    np.testing.assert_allclose(session.run(None, row)[0], expected["output"], atol=1e-5)
    assert fk.Table.load(STORED / "homes.onnx").classes == tuple(metadata_of(session)["classes"])
