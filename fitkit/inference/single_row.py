"""Recognizing inputs that the model refuses because they are a single row, such as one image, with no axis of rows."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

import jax

from fitkit.base.trees import PyTree
from fitkit.checks.inputs import input_checks
from fitkit.data.arrays import device_dtype
from fitkit.data.ragged.array import has_ragged
from fitkit.errors import ShapeError
from fitkit.runtime.parts import ModelParts
from fitkit.step.pure_model import StepKeys


@contextmanager
def explaining_a_single_row(parts: ModelParts, x: PyTree, method: str | None) -> Iterator[None]:
    """Replace a ShapeError about the inputs `x` by one that names the cause, if they fit as one row of a batch."""
    try:
        yield
    except ShapeError as error:
        if _fits_as_a_row(parts, x, (), method):
            shapes = jax.tree.map(lambda array: array.shape, x)
            raise ShapeError(
                f"The inputs have shape {shapes}, which fits the model as a single row, but it takes a batch. Add an "
                "axis of rows: x[None]. From a frame, take frame.iloc[[i]]."
            ) from error
        if getattr(x, "ndim", None) == 2 and _fits_as_a_row(parts, x, (1,), method):
            # A batch of flattened images has two axes too, so the model's own advice stays.
            raise ShapeError(
                f"{error}\nIf the inputs, of shape {x.shape}, are a single row, such as one grey image, add an axis "
                "of rows and one of channels instead: x[None, ..., None]."
            ) from error
        raise


def _fits_as_a_row(parts: ModelParts, x: PyTree, added_axes: tuple[int, ...], method: str | None) -> bool:
    if not parts.adapter.is_initialized or has_ragged(x):
        return False
    blueprint, weights = parts.adapter.split()
    model = replace(parts.pure_model(blueprint), method=method)
    batch = jax.tree.map(lambda array: jax.ShapeDtypeStruct((2, *array.shape, *added_axes), device_dtype(array)), x)

    def outputs_for(batch: PyTree) -> PyTree:
        outputs, _ = parts.objective.outputs(model, weights, batch, StepKeys())
        return outputs

    try:
        with parts.devices.tracing():
            jaxpr = jax.make_jaxpr(outputs_for)(batch).jaxpr
        input_checks(jaxpr, jaxpr.invars, "inputs", batch)
    except Exception:
        return False
    return True
