"""Named tuples, lists and dataclasses reach the user's functions as they were given, by every route."""

import collections
import dataclasses
from typing import NamedTuple

import jax
import numpy as np
import pytest
from flax import linen, nnx, struct
from helpers import Identity, output_of, quiet

import fitkit as fk

A = np.arange(18, dtype=np.float32).reshape(6, 3)
B = A % 4
Y = np.zeros((6, 3), np.float32)


class Pair(NamedTuple):
    first: np.ndarray
    second: np.ndarray


@struct.dataclass
class Record:
    first: np.ndarray
    second: np.ndarray
    factor: int = struct.field(pytree_node=False, default=1)


class ByName(Identity):
    def __call__(self, batch, train=False):
        return super().__call__(batch.first - batch.second)


class ByNameWithOption(Identity):
    def __call__(self, batch, unused=None):
        return super().__call__(batch.first - batch.second)


class ByPosition(Identity):
    def __call__(self, first, second):
        return super().__call__(first - second)


class OfList(Identity):
    def __call__(self, inputs):
        first, second = inputs
        return super().__call__(first - second)


class LinenByName(linen.Module):
    @linen.compact
    def __call__(self, batch, train):
        return batch.first - batch.second + 0 * self.param("weight", linen.initializers.ones, ())


def as_list(*arrays):
    return list(arrays)


def routes(container, a=A, b=B):
    """The last batch of the stream has as many rows as the container has arrays."""
    return {
        "arrays": fk.Dataset(container(a, b), Y),
        "stream": fk.Stream([(container(a[rows], b[rows]), Y[rows]) for rows in (slice(4), slice(4, 6))]),
        "source": fk.Dataset.from_source([(container(a[row], b[row]), Y[row]) for row in range(6)]),
    }


@pytest.mark.parametrize("route", ["arrays", "stream", "source"])
@pytest.mark.parametrize("container", [Pair, Record])
def test_a_container_with_fields_arrives_with_them(container, route):
    predictions = fk.compile(ByName(), loss="mae").get_preds(routes(container)[route], with_x=True)
    assert predictions.outputs.tolist() == (A - B).tolist()
    assert predictions.x.second.tolist() == B.tolist()


@pytest.mark.parametrize("route", ["arrays", "stream"])
@pytest.mark.parametrize("module", [OfList, ByPosition])
def test_a_list_of_inputs_is_not_read_as_rows(module, route):
    assert fk.compile(module(), loss="mae").predict(routes(as_list)[route]).tolist() == (A - B).tolist()


def test_a_list_of_inputs_of_different_shapes_may_be_the_row_of_a_source():
    source = routes(as_list, b=B[:, :1])["source"]
    assert fk.compile(OfList(), loss="mae").predict(source).tolist() == (A - B[:, :1]).tolist()


@pytest.mark.parametrize(
    ("module", "container"),
    [
        (ByPosition, Pair),
        (ByNameWithOption, Pair),
        (lambda: nnx.Sequential(ByName()), Pair),
        (LinenByName, Pair),
        (OfList, as_list),
        (ByPosition, as_list),
    ],
)
def test_inputs_alone_are_passed_as_the_module_takes_them(module, container):
    model = fk.compile(module(), loss="mae")
    assert model.predict(container(A, B)).tolist() == (A - B).tolist()
    assert model.get_preds(container(A, B)).outputs.tolist() == (A - B).tolist()


@pytest.mark.parametrize(("container", "kind"), [(Pair, Pair), (as_list, list)])
def test_a_loss_gets_the_targets_in_their_container(container, kind):
    def loss(outputs, targets):
        assert type(targets) is kind
        return (outputs - targets[0] + targets[1]).mean(-1)

    history = quiet(fk.compile(Identity(), loss=loss), (Y, container(A, B))).fit(1).history
    assert history["loss"] == [pytest.approx((B - A).mean())]


def test_a_list_with_an_array_for_each_row_is_still_one_array():
    assert fk.Dataset(list(A), Y).x.tolist() == A.tolist()
    assert fk.Dataset(list(A[:3]), Y[:3]).x.tolist() == A[:3].tolist()
    assert fk.compile(Identity(), loss="mae").predict(list(A)).tolist() == A.tolist()


def test_rows_of_the_wrong_width_are_not_taken_for_columns():
    with pytest.raises(fk.ShapeError, match="last axis of 4"):
        fk.compile(nnx.Linear(4, 1, rngs=nnx.Rngs(0)), loss="mse").predict(list(A[:4]))


def test_a_list_of_columns_for_a_layer_is_blamed_on_the_loader():
    with pytest.raises(fk.ShapeError, match="list of columns"):
        fk.compile(nnx.Linear(3, 3, rngs=nnx.Rngs(0)), loss="mse").evaluate(fk.Stream([(list(A.T), Y)]))


def test_the_parts_of_a_named_batch_are_found_by_name():
    batch = collections.namedtuple("Batch", "y x")(Y, A)
    assert fk.compile(Identity(), loss="mae").predict(fk.Stream([batch])).tolist() == A.tolist()


def test_a_dataclass_that_jax_does_not_know_is_refused():
    unknown = dataclasses.make_dataclass("Unknown", ["first"])
    with pytest.raises(fk.DataError, match="register_dataclass"):
        fk.Dataset(unknown(A))


def test_predictions_with_a_named_tuple_can_be_saved(tmp_path):
    fk.compile(ByName(), loss="mae").get_preds(routes(Pair)["arrays"], with_x=True).save(tmp_path / "saved.npz")
    assert fk.Predictions.load(tmp_path / "saved.npz").x[1].tolist() == B.tolist()


def test_an_export_takes_a_tuple_in_place_of_a_named_tuple(tmp_path):
    fk.compile(ByName(), loss="mae").export(tmp_path / "model.jax", Pair(A, B))
    exported = jax.export.deserialize(bytearray((tmp_path / "model.jax").read_bytes()))
    assert exported.call((A, B)).tolist() == (A - B).tolist()


@pytest.mark.parametrize("wrap", [lambda x: {"inner": x}, lambda x: [x], lambda x: (x,)])
@pytest.mark.parametrize(
    "use",
    [
        fk.Dataset,
        lambda x: fk.Dataset.from_source([(x, 0)]),
        lambda x: fk.compile(Identity(), loss="mae").predict(x),
        lambda x: fk.compile(Identity(), loss="mae").evaluate(fk.Stream([(x, Y)])),
    ],
)
def test_deep_nesting_is_refused_with_the_limit(use, wrap):
    x = A
    for _ in range(5000):
        x = wrap(x)
    with pytest.raises(fk.DataError, match="more than 100 deep"):
        use(x)


@pytest.mark.slow
def test_what_torch_collates_means_what_the_rows_meant():
    script = """
        import torch
        from helpers import *
        class Difference(Identity):
            def __call__(self, first, second):
                return super().__call__(first - second)
        a = np.arange(12, dtype="f").reshape(6, 2)
        rows = [((first, first % 3), np.zeros(2, "f")) for first in a]
        for size in (2, 4):
            stream = fk.Stream(torch.utils.data.DataLoader(rows, batch_size=size))
            assert fk.compile(Difference(), loss="mae").predict(stream).tolist() == (a - a % 3).tolist()
        square = fk.Stream(torch.utils.data.DataLoader([(row, 0.0) for row in a.tolist()], batch_size=2))
        try:
            fk.compile(nnx.Linear(2, 1, rngs=nnx.Rngs(0)), loss="mae").evaluate(square)
        except fk.ShapeError as error:
            print(error)
    """
    assert "Make each row an array" in output_of(script)
