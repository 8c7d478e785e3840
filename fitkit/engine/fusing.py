"""Many steps in one call."""

import time
from collections import deque
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from fitkit.engine.forward import Rows
from fitkit.engine.placement import gather, specs_for
from fitkit.engine.programs import Program, compile_program, trace
from fitkit.engine.split import COUNTER, Probe, Split
from fitkit.errors import SyncError

# (carry, constants, batch, this step's settings) -> (carry, this step's record)
Step = Callable[[Any, Any, Rows, Any], tuple[Any, Any]]

_MOST_STEPS = 1024
_MOST_BYTES_PER_CALL = 1 << 21
_SECONDS_PER_CALL = 0.15


@dataclass(frozen=True, eq=False)
class Call:
    """Steps that the device has been given. Each part of `records` has a step per line."""

    records: list[Any]
    settings: np.ndarray
    batch_size: int

    def __len__(self) -> int:
        return len(self.settings)

    def read(self) -> Any:
        """Wait for the device."""
        return jax.tree.map(lambda *parts: np.concatenate([np.asarray(p) for p in parts])[: len(self)], *self.records)


def _sync_error(split: str, error: Exception) -> SyncError:
    return SyncError(f"The device failed on {split!r}: {type(error).__name__}: {error}", split)


def _looped(step: Step) -> Callable[..., Any]:
    """The count is traced, so one executable serves every count, and the count changes no bit."""

    def run(carry: Any, constants: Any, data: Rows, indices: Any, settings: Any, count: Any) -> Any:
        def step_at(number: Any, carry: Any) -> Any:
            chosen, setting = (lax.dynamic_index_in_dim(a, number, keepdims=False) for a in (indices, settings))
            batch = jax.tree.map(lambda array: array.at[chosen].get(mode="promise_in_bounds"), data)
            return step(carry, constants, batch, setting)

        traced_step = jax.jit(step_at, inline=True)  # Asking for its shapes then costs no second trace.

        def body(number: Any, state: Any) -> Any:
            carry, record = traced_step(number, state[0])
            write = lambda lines, line: lax.dynamic_update_index_in_dim(lines, line, number, 0)  # noqa: E731
            return carry, jax.tree.map(write, state[1], record)

        _, record = traced_step.eval_shape(count, carry)
        lines = jax.tree.map(lambda line: jnp.zeros((len(indices), *line.shape), line.dtype), record)
        return lax.fori_loop(np.uint32(0), count, body, (carry, lines))

    return run


def _single(step: Step) -> Callable[..., Any]:
    def run(*arguments: Any) -> Any:
        carry, record = step(*arguments)
        return carry, jax.tree.map(lambda line: line[None], record)

    return run


class FusedStep:
    """A step's programs for one split: a loop over its full batches, and a plain one for any other size.

    `key` must tell the step from any other with the same probe. The carry is donated.
    """

    def __init__(
        self, step: Step, key: Hashable, split: Split, probe: Probe, specs: tuple[Any, Any, Any], record_bytes: int
    ) -> None:
        carry, constants, setting = specs
        self._split, batching = split, split.batching
        fitting = _MOST_BYTES_PER_CALL // (4 * batching.size + record_bytes)
        self.capacity = int(max(1, min(fitting, _MOST_STEPS, split.feed.most_rows / batching.size)))

        # Inside a loop, XLA's CPU back end runs a convolution 5 to 100 times slower unless it is rewritten. The
        # loop is worth having even so: each call must fault in its scratch memory, which costs up to a third.
        needs_rewrites = probe.has_convolution and jax.default_backend() == "cpu"

        def program(function: Callable[..., Any], *arguments: Any, only_rewritten: bool = False) -> Program:
            arguments, rewrite_ops = (carry, constants, *arguments), split.recipe.rewrite_ops
            leaves, tree = jax.tree.flatten(arguments)
            return split.recipe.programs.get(
                (key, probe.key, tree, tuple(leaves)),
                lambda: compile_program(
                    trace(function, arguments, donate_first=True), rewrite_ops, only_rewritten=only_rewritten
                ),
            )

        self._single = lambda size: program(_single(step), specs_for(split.rows, size), setting)
        self._loop, self._needs_rewrites = None, needs_rewrites
        if not needs_rewrites or (split.recipe.rewrite_ops and probe.is_rewritable):
            indices = jax.ShapeDtypeStruct((self.capacity, batching.size), np.uint32)
            settings = jax.ShapeDtypeStruct((self.capacity, *setting.shape), setting.dtype)
            self._loop = program(
                _looped(step), split.feed.specs, indices, settings, COUNTER, only_rewritten=needs_rewrites
            )
        sizes = [size for size in (0 if self._loop else batching.size, batching.last) if size]
        self._singles = {size: self._single(size) for size in sizes}

    def is_ready(self, batch_size: int) -> bool:
        program = self._singles.get(batch_size, self._loop)
        assert program is not None
        is_ready = program.is_ready()
        if is_ready and program is self._loop and self._needs_rewrites and program.failed:
            self._singles[batch_size] = self._single(batch_size)
            return False
        return is_ready

    def dispatch(self, carry: Any, constants: Any, indices: np.ndarray, settings: np.ndarray) -> tuple[Any, Call]:
        """Start a step for each line of `indices` and `settings`, and return without waiting."""
        try:
            return self._dispatch(carry, constants, indices, settings)
        except (jax.errors.JaxRuntimeError, ValueError) as error:  # A call that is not queued fails at once.
            raise _sync_error(self._split.name, error) from error

    def _dispatch(self, carry: Any, constants: Any, indices: np.ndarray, settings: np.ndarray) -> tuple[Any, Call]:
        count, size = indices.shape
        if size in self._singles:
            records = []
            for chosen, setting in zip(indices, settings, strict=True):
                carry, record = self._singles[size](carry, constants, gather(self._split.rows, chosen), setting)
                records.append(record)
            return carry, Call(records, settings, size)
        assert self._loop is not None
        data, places = self._split.feed.take(indices)
        lines = self._filled(places, np.uint32), self._filled(settings, settings.dtype)
        carry, record = self._loop(carry, constants, data, *lines, np.uint32(count))
        return carry, Call([record], settings, size)

    def _filled(self, lines: np.ndarray, dtype: Any) -> np.ndarray:
        filled = np.empty((self.capacity, *lines.shape[1:]), dtype)
        filled[: len(lines)] = lines
        return filled


class Pipeline:
    """Reads call n after call n + 1 has been dispatched, and sizes calls to last about 150 ms."""

    def __init__(self, split: str, deliver: Callable[[Call, Any], None], steps_per_call: int | None) -> None:
        self._split, self._deliver = split, deliver
        self._is_paced = steps_per_call is None
        self.steps_per_call = steps_per_call or 1
        self._calls: deque[Call] = deque()
        self._clock = 0.0

    def start_clock(self) -> None:
        if not self._calls:
            self._clock = time.perf_counter()

    def add(self, call: Call) -> None:
        self._calls.append(call)

    def drain(self, leave: int = 0) -> None:
        while len(self._calls) > leave:
            try:
                records = self._calls[0].read()
            except Exception as error:
                self._calls.clear()  # The later ones depend on this one, and would only repeat its error.
                raise _sync_error(self._split, error) from error
            call = self._calls.popleft()
            if self._is_paced:
                self._pace(len(call), time.perf_counter() - self._clock)
            self._deliver(call, records)
            self._clock = time.perf_counter()  # A slow callback must not make the calls shorter.

    def _pace(self, steps: int, seconds: float) -> None:
        # A call that was cut short, or was done before it was read, says little: hence the limits.
        if seconds > _SECONDS_PER_CALL or steps >= self.steps_per_call // 8:
            fitting = int(steps * _SECONDS_PER_CALL / max(seconds, 1e-6))
            self.steps_per_call = max(1, min(fitting, 8 * steps))
