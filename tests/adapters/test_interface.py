"""What every `ModelAdapter` promises. A new library gets an entry in `MODULES`."""

import jax
import numpy as np
import pytest
from flax import linen, nnx

from fitkit.adapters import adapter_for
from fitkit.errors import ShapeError

X = np.arange(8, dtype=np.float32).reshape(2, 4)


class InNnx(nnx.Module):
    def __init__(self):
        self.norm = nnx.BatchNorm(4, momentum=0.5, rngs=nnx.Rngs(0))
        self.head = nnx.Linear(4, 3, rngs=nnx.Rngs(0))

    def __call__(self, x):
        return self.head(self.norm(x))


class InLinen(linen.Module):
    @linen.compact
    def __call__(self, x, train):
        x = linen.BatchNorm(use_running_average=not train, momentum=0.5, name="norm")(x)
        return linen.Dense(3, name="head")(x)


MODULES = [InNnx, InLinen]


@pytest.fixture(scope="module", params=MODULES)
def original(request):
    adapter = adapter_for(request.param())
    if not adapter.is_initialized:
        adapter.initialize(X, seed=0, what="inputs", rows=len(X))
    return adapter


@pytest.fixture
def adapter(original):
    return original.clone()


def copy_of(adapter, train):
    blueprint, weights = adapter.split()
    return blueprint.build(weights, train, jax.random.key)


def fill_with(adapter, value):
    adapter.set_arrays([np.full(array.shape, value, array.dtype) for array in adapter.arrays()])


def holds_only(adapter, value):
    return all(np.all(array == value) for array in adapter.arrays())


def test_the_description_counts_the_parameters(adapter):
    assert adapter.description in ("InNnx with 23 parameters", "InLinen with 23 parameters")


def test_split_trains_only_what_the_filter_matches(adapter):
    blueprint, _ = adapter.split("head")
    assert [path[-2:] for path in blueprint.param_paths] == [("head", "bias"), ("head", "kernel")]


def test_write_back_reaches_the_model(adapter):
    blueprint, weights = adapter.split()
    adapter.write_back(blueprint, jax.tree.map(np.zeros_like, weights))
    assert holds_only(adapter, 0)


def test_new_values_leave_the_blueprint_equal(adapter):
    before, _ = adapter.split()
    fill_with(adapter, 7)
    assert adapter.split()[0] == before


def test_changing_a_clone_leaves_the_original_alone(adapter):
    fill_with(adapter, 1)
    fill_with(adapter.clone(), 2)
    assert holds_only(adapter, 1)


def test_a_copy_in_training_mode_moves_its_statistics(adapter):
    model = copy_of(adapter, train=True)
    model.call(X)
    ((path, momentum),) = model.batch_norm_momenta().items()
    mean_index, _ = adapter.split()[0].statistics_indices(path)
    np.testing.assert_allclose(model.variables()[mean_index], (1 - momentum) * X.mean(0))


def test_calling_a_copy_leaves_the_model_alone(adapter):
    model = copy_of(adapter, train=True)
    model.call(X)
    batch_norms = list(model.batch_norm_momenta())
    assert adapter.with_fresh_statistics(batch_norms) == batch_norms


def test_watching_tells_of_the_layers_in_the_order_that_they_return(adapter):
    model = copy_of(adapter, train=False)
    seen = []
    with model.watching(lambda path, kind, result: seen.append(path[-1:])):
        model.call(X)
    assert list(dict.fromkeys(seen)) == [("norm",), ("head",), ()]


def test_restore_puts_named_arrays_back(adapter):
    fill_with(adapter, 1)
    stored = adapter.named_arrays()
    fill_with(adapter, 2)
    adapter.restore(stored, "the copy", layout=adapter.layout())
    assert holds_only(adapter, 1)


def test_a_refused_restore_changes_nothing(adapter):
    stored = adapter.named_arrays() | {"stray": np.zeros(1)}
    fill_with(adapter, 2)
    with pytest.raises(ShapeError, match="stray"):
        adapter.restore(stored, "the copy", layout=adapter.layout())
    assert holds_only(adapter, 2)


def test_the_module_of_an_adapter_gets_the_same_kind_of_adapter(adapter):
    assert type(adapter_for(adapter.module)) is type(adapter)
