"""A model's raw outputs for inputs that need have no targets."""

import functools
import itertools
import operator
from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from dataclasses import dataclass, replace
from typing import NamedTuple

import jax
import numpy as np

from fitkit.adapters.base import Weights
from fitkit.base.trees import PyTree
from fitkit.checks.assignments import check_assignments
from fitkit.checks.batch_dependence import check_model
from fitkit.checks.image_shapes import warn_of_another_image_shape
from fitkit.checks.inputs import input_checks
from fitkit.checks.randomness import warn_of_dropout
from fitkit.data.batch import Rows
from fitkit.data.dataset import Dataset, check_dataset, require_equal_rows
from fitkit.data.ragged.array import Ragged, has_ragged
from fitkit.data.ragged.outputs import cut_back
from fitkit.data.source_dataset import SourceDataset
from fitkit.data.stream import Data, Stream, allows_nan, is_per_process
from fitkit.data.stream_reader import StreamReader
from fitkit.feeds.base import Layout
from fitkit.feeds.multihost import in_every_process
from fitkit.feeds.resident import gather, specs_for
from fitkit.inference.ragged_rows import RaggedInputs, in_the_datas_order, joined
from fitkit.inference.single_row import explaining_a_single_row
from fitkit.losses.sums import count_of
from fitkit.parallel.consistency import require_same_weights
from fitkit.parallel.sharding import placed, weight_specs
from fitkit.parallel.team import Team
from fitkit.runtime.executor import Executor
from fitkit.runtime.parts import ModelParts
from fitkit.runtime.preflight import initialize
from fitkit.runtime.programs import Eager, compile_program, trace
from fitkit.runtime.scale_inspection import inspect_scale_of_inputs
from fitkit.step.pure_model import LostAssignments, StepKeys
from fitkit.tracing.dataflow import graph_of
from fitkit.tracing.eager import is_eager
from fitkit.tracing.fingerprint import Fingerprint

_EXAMPLE_ROWS = 32
_BATCHES_IN_A_RAGGED_CHUNK = 16


class _Predictor(NamedTuple):
    """The model, compiled for one shape of batch.

    Attributes:
        run: Returns the outputs, given this process's share of a batch, and the seed and the batch's number.
        check: Refuses inputs whose values do not fit the model.
        mixes_rows: Whether the outputs would change if the batch were padded.
    """

    run: Callable[[PyTree, np.ndarray], PyTree]
    check: Callable[[PyTree], None]
    mixes_rows: bool = False


@dataclass(frozen=True)
class _PaddedBatch:
    """A block of one step: this process's `share` of a batch, of which the first `real_rows` are not padding.

    Rows of different lengths come in any order. So such a batch has `row_numbers`, and `finish` cuts its outputs back.
    """

    predictor: _Predictor
    layout: Layout
    share: PyTree
    real_rows: int
    number: int
    row_numbers: np.ndarray
    finish: Callable[[PyTree], PyTree] = lambda outputs: outputs

    def __len__(self) -> int:
        return 1


class _OneByOne:
    """Gives the executor one batch for each call. A predictor waits for its own compilation when it is run."""

    def __init__(self, batches: Iterator[_PaddedBatch]) -> None:
        self._batches = batches
        self._next: _PaddedBatch | None = None
        self.is_over = False

    def upcoming(self) -> Layout | None:
        if self._next is None:
            self._next = next(self._batches, None)
        self.is_over = self._next is None
        return None if self._next is None else self._next.layout

    def take(self, most: int, capacity: int) -> _PaddedBatch:
        batch = self._next
        assert batch is not None
        self._next = None
        return batch

    def wait_for_compilation(self, layout: Layout) -> bool:
        return True

    def capacity(self, layout: Layout) -> int:
        return 1


@dataclass(frozen=True)
class _Prediction:
    """One batch's outputs, which the device may still be computing."""

    outputs: PyTree
    batch: _PaddedBatch
    team: Team

    def __len__(self) -> int:
        return 1

    def read(self) -> PyTree:
        return self.batch.finish(jax.tree.map(lambda array: np.asarray(array)[: self.batch.real_rows], self.outputs))

    def explain_failure(self, error: Exception) -> Exception:
        return self.team.blame(error) or error


def predict(
    parts: ModelParts, data: Data, batch_size: int, method: str | Callable[..., PyTree] | None = None, seed: int = 0
) -> PyTree:
    """Return the outputs of the model, or of its `method`, for every row, as NumPy arrays.

    An output for each position of rows that differ in length is a list of arrays.
    """
    outputs = outputs_for(parts, data, batch_size, method, seed)
    return jax.tree.map(lambda array: list(array) if isinstance(array, Ragged) else array, outputs)


def outputs_for(
    parts: ModelParts, data: Data, batch_size: int, method: str | Callable[..., PyTree] | None = None, seed: int = 0
) -> PyTree:
    """Return what `predict` does, but with `Ragged` in place of lists.

    All batches have one size, which is a power of two for short inputs, so that few programs serve all lengths. The
    last batch is filled up by repeating its rows, unless the model's trace shows that this would change the others.
    """
    method_name = None if method is None else parts.adapter.method_name(method)
    warn_of_another_image_shape(data, parts.vocabulary, parts.warner)
    team = parts.devices.team
    require_same_weights(team, parts.adapter.named_weights)
    outputs: list[PyTree] = []
    row_numbers: list[np.ndarray] = []

    def dispatch(batch: _PaddedBatch) -> _Prediction:
        row_numbers.append(batch.row_numbers)
        with team.collectively("a batch to predict"):
            return _Prediction(batch.predictor.run(batch.share, np.array([seed, batch.number], np.uint32)), batch, team)

    executor: Executor[_Prediction] = Executor(lambda call, rows: outputs.append(rows), steps_per_call=1)
    with closing(_padded_batches(parts, data, batch_size, method_name)) as batches:
        feed = _OneByOne(batches)
        executor.run(feed, programs=feed, dispatch=dispatch)
    is_in_order = (np.diff(np.concatenate(row_numbers)) > 0).all()
    return joined(outputs) if is_in_order else in_the_datas_order(joined(outputs), row_numbers)


def _padded_batches(
    parts: ModelParts, data: Data, batch_size: int, method: str | None
) -> Generator[_PaddedBatch, None, None]:
    devices = parts.devices
    predictors: dict[str, _Predictor] = {}
    numbers = itertools.count()
    rows_before = 0

    def predictor_for(x: PyTree, size: int, padded_rows: PyTree = None) -> _Predictor:
        batch = specs_for(Rows(x if padded_rows is None else padded_rows), size).x
        key = str(jax.tree.flatten(batch))
        if key not in predictors:
            predictors[key] = _compile(parts, x, batch, method)
        return predictors[key]

    def ragged_batches(x: PyTree, size: int) -> Iterator[_PaddedBatch]:
        inputs = RaggedInputs(parts, x, method)
        for number, (indices, widths) in enumerate(inputs.batches(size)):
            batch = inputs.padded(np.resize(indices, size), widths)
            predictor = predictor_for(x, size, batch)
            if number == 0:
                predictor.check(x)
            padding = jax.tree.map(operator.itemgetter(slice(len(indices))), batch.padding)
            finish = functools.partial(cut_back, extents=inputs.extents, padding=padding)
            layout = Layout.of(Rows(batch))
            share = devices.share_of(batch)
            yield _PaddedBatch(predictor, layout, share, len(indices), next(numbers), rows_before + indices, finish)

    for x in input_chunks(parts, data, batch_size):
        initialize(parts, x)
        count = count_of(x)
        size = devices.padded(min(batch_size, _next_power_of_two(count)))
        if has_ragged(x):
            yield from ragged_batches(x, size)
            rows_before += count
            continue
        with explaining_a_single_row(parts, x, method):
            predictor = predictor_for(x, size)
        predictor.check(x)
        layout = Layout.of(specs_for(Rows(x), size))
        for start in range(0, count, size):
            indices = np.arange(start, min(start + size, count))
            padded_size = size
            if predictor.mixes_rows and len(indices) < size:
                padded_size = devices.padded(len(indices))
                predictor = predictor_for(x, padded_size)
                layout = Layout.of(specs_for(Rows(x), padded_size))
            share = gather(Rows(x), devices.share_of(np.resize(indices, padded_size))).x
            yield _PaddedBatch(predictor, layout, share, len(indices), next(numbers), rows_before + indices)
        rows_before += count


def input_chunks(parts: ModelParts, data: Data, size: int, *, as_given: bool = False) -> Iterator[PyTree]:
    """Yield the inputs chunk by chunk, the same in every process.

    Their columns are put in the model's order, unless `as_given` is set.
    """
    own = (chunk.x if as_given else parts.vocabulary.inputs("inputs", chunk) for chunk in _chunks(data, size))
    return in_every_process(parts.devices, own, is_joined=is_per_process(data))


def first_chunk(data: Data) -> Dataset:
    """Return rows that can serve as an example: all that are in memory, or else the first few."""
    with closing(_chunks(data, _EXAMPLE_ROWS)) as chunks:
        return next(chunks)


def _chunks(data: Data, size: int) -> Generator[Dataset, None, None]:
    """Yield arrays as one chunk, a stream batch by batch, and a source of rows `size` rows at a time."""
    if isinstance(data, Stream):
        with closing(StreamReader(data)) as reader:
            for batch, _ in reader.batches(1, 0):
                require_equal_rows(batch)
                check_dataset(batch, allow_nan=allows_nan(data))
                yield batch
    elif isinstance(data, SourceDataset):
        is_ragged = data.is_ragged()
        start = 0
        while start < len(data):
            # Many batches of rows that differ in length are read together, so that they can be sorted by it.
            stop = start + size * (_BATCHES_IN_A_RAGGED_CHUNK if is_ragged else 1)
            batch = data.read(slice(start, stop), allow_ragged=True)
            is_ragged = is_ragged or has_ragged(batch.x)
            start = stop
            check_dataset(batch, allow_nan=data.allow_nan)
            yield batch
    else:
        require_equal_rows(data)
        yield data


def _next_power_of_two(count: int) -> int:
    return max(2, 1 << (count - 1).bit_length())


def _compile(parts: ModelParts, x: PyTree, batch_specs: PyTree, method: str | None) -> _Predictor:
    """Compile the model for batches of these shapes, and check it against the inputs `x`."""
    devices = parts.devices
    blueprint, weights = parts.adapter.split()
    stored = weight_specs(devices, blueprint, weights)
    model = parts.pure_model(blueprint, row_count=count_of(x))
    model = replace(model, method=method, weight_specs=stored, lost=LostAssignments())

    def run(weights: Weights, batch: PyTree, seed_and_number: jax.Array) -> PyTree:
        outputs, _ = parts.objective.outputs(model, weights, batch, StepKeys(*seed_and_number))
        return outputs

    if is_eager():
        return _Predictor(functools.partial(Eager(run), weights), lambda _: None)
    specs = (stored, jax.tree.map(devices.sent, batch_specs), jax.ShapeDtypeStruct((2,), np.uint32))
    own = trace(run, specs, devices)
    weights = placed(weights, stored)
    jaxpr = own.traced.jaxpr
    check = input_checks(jaxpr.jaxpr, jaxpr.jaxpr.invars[len(jax.tree.leaves(weights)) :], "inputs", x)
    mixes_rows = False
    check_assignments(model, parts.warner)
    if not parts.objective.tta:
        graph = graph_of(jaxpr)
        sources = graph.inputs[: len(weights.params)] + graph.inputs[len(jax.tree.leaves(weights)) : -1]
        warn_of_dropout(graph, graph.outputs, sources, graph.inputs[-1], parts.warner)
        rows = graph.inputs[len(jax.tree.leaves(weights)) : -1]
        mixes_rows = check_model(graph, rows, graph.outputs, parts.warner) or parts.mixes_rows
        inspect_scale_of_inputs(parts, graph, rows, x)
    key = (Fingerprint(jaxpr).key, jax.tree.structure((specs, own.traced.out_info)), tuple(jax.tree.leaves(specs)))
    program = parts.programs.get(key, lambda: compile_program(own, parts.rewrite_ops))
    return _Predictor(lambda share, counters: program(weights, devices.send(share), counters), check, mixes_rows)
