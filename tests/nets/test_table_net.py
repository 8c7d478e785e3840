"""`fk.nets.TableNet`, and raw tables from the frame to scored predictions."""

import subprocess
import sys

import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from helpers import ROOT
from tables import homes, prepared, shops

import fitkit as fk


def fitted(net, table, train, epochs, max_lr=None, **options):
    model = fk.compile(net, prepare=table, **{"loss": "mse"} | options)
    fk.Trainer(model, train, batch_size=100, progress=False).fit_one_cycle(epochs, max_lr)
    return model


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_each_category_looks_up_its_own_vector_in_any_precision(dtype):
    names = [f"c{number:04}" for number in range(1000)]
    table = fk.Table({"a": [*names * 3, "rare"], "y": np.random.default_rng(0).normal(size=3001)}, "y")
    (embedding,) = fk.nets.TableNet(table, hidden=()).features.embeddings
    embedding.vectors.embedding[...] = jnp.arange(1001.0)[:, None] + jnp.zeros(8)
    found = np.asarray(embedding(jnp.asarray(prepared(table, {"a": ["rare", *names]}).x, dtype)))[:, 0]
    np.testing.assert_allclose(found / found[1], np.arange(1001), rtol=1e-5)


def test_rows_without_a_target_get_one_decoded_value_each():
    table = fk.Table(homes(), "price")
    model = fk.compile(fk.nets.TableNet(table, hidden=()), loss="mse", prepare=table)
    assert model.get_preds(homes().drop(columns="price")).decoded.shape == (8,)


def test_loaded_weights_read_the_stored_tables_order_of_columns(tmp_path):
    rows = {"area": [50.0, 80.0, 65.0], "town": ["Ely", "Rye", "Ely"], "price": [210.0, 330.0, 250.0]}
    tables = fk.Table(rows, "price"), fk.Table(dict(reversed(rows.items())), "price")
    saved, loaded = (fk.compile(fk.nets.TableNet(table, hidden=()), loss="mse", prepare=table) for table in tables)
    saved.save(tmp_path / "m.safetensors")
    loaded.load(tmp_path / "m.safetensors")
    np.testing.assert_array_equal(loaded.predict(rows), saved.predict(rows))


def test_anything_but_a_table_is_refused():
    with pytest.raises(TypeError, match=r"needs an fk\.Table, but got a DataFrame"):
        fk.nets.TableNet(homes())


def test_it_learns_many_categories_and_a_step_in_the_targets_units():
    rows = shops()
    train, test = rows[:2500], rows[2500:]
    table = fk.Table(train, "sales")
    model = fitted(fk.nets.TableNet(table, hidden=(32,)), table, train, 20, 0.01, allow="unseen_category")
    # The noise is 200, and the sales vary by 1,100.
    assert np.sqrt(np.mean((model.get_preds(test).decoded - test["sales"]) ** 2)) < 400


@pytest.mark.slow
def test_a_plain_network_learns_many_categories_from_their_codes():
    rows = shops(6000)
    train, test = rows[:5000], rows[5000:]
    table, rngs = fk.Table(train, "sales"), nnx.Rngs(0)
    net = nnx.Sequential(nnx.Linear(table.width, 128, rngs=rngs), nnx.relu, nnx.Linear(128, table.outputs, rngs=rngs))
    model = fitted(net, table, train, 60, 0.01)
    assert np.sqrt(np.mean((model.get_preds(test).decoded - test["sales"]) ** 2)) < 400


@pytest.mark.slow
@pytest.mark.parametrize(
    ("labels", "options"),
    [(["low", "high"], {}), ([True, False], {}), ([2, 1], {}), (["no", "yes"], {"outputs": 1})],
)
def test_classes_are_predicted_as_their_own_labels(labels, options):
    rows = shops(400, 3).assign(sales=lambda rows: np.where(rows["price"] < 20, *labels))
    table = fk.Table(rows, "sales", allow="target_leak")
    loss = "binary_cross_entropy" if options else "cross_entropy"
    model = fitted(fk.nets.TableNet(table, hidden=(16,), **options), table, rows, 30, 0.01, loss=loss)
    records = [{"shop": "shop 1", "price": price} for price in (10, 40)]
    assert model.get_preds(records).decoded.tolist() == labels


@pytest.mark.slow
def test_a_new_process_predicts_the_same_on_a_record_without_a_frame_library(tmp_path):
    table = fk.Table(homes(), "price")
    model = fitted(fk.nets.TableNet(table), table, homes(), 2)
    model.save(tmp_path / "homes.safetensors")
    record = {"area": None, "rooms": "3", "town": "Rye", "garden": True, "sold": "2024-05-17"}
    code = f"""
import sys, fitkit as fk
model = fk.compile(fk.nets.TableNet(fk.Table.load(sys.argv[1])), loss="mse")
model.load(sys.argv[1])
print(model.get_preds({record}).decoded.item())
assert not {{"pandas", "polars", "narwhals"}} & set(sys.modules)
"""
    command = [sys.executable, "-c", code, tmp_path / "homes.safetensors"]
    printed = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=True).stdout
    assert float(printed) == model.get_preds(record).decoded.item()
