"""Compiling a step into programs that run many steps in one call, and starting them on the device."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from fitkit.data.batch import Rows, describe
from fitkit.errors import SyncError, TrainingError, warn
from fitkit.feeds.base import Block, Layout
from fitkit.feeds.resident import bytes_of
from fitkit.parallel.devices import without_spare_rows
from fitkit.runtime.preflight import COUNTER, BoundSplit, Preflight
from fitkit.runtime.programs import WHOLE, Eager, Program, compile_program, trace
from fitkit.tracing.eager import is_eager

# (carry, constants, batch, this step's settings) -> (carry, this step's record)
Step = Callable[[Any, Any, Rows, Any], tuple[Any, Any]]

_MOST_STEPS = 1024
_MOST_BYTES_PER_CALL = 1 << 21
_BYTES_PER_CHUNK = 1 << 24
_MANY_SHAPES = 8
_MOST_QUEUED = 4  # On jax 0.10, dozens of queued programs with collectives deadlock.


@dataclass(frozen=True, eq=False)
class Call:
    """Steps that the device has been given, and may still be running.

    Attributes:
        records: What the steps return, in one part for each program that was started. Each array has a row per step.
        settings: The hyperparameters of each step, a row for each.
        block: The steps' batches.
        explain_failure: Returns the error to raise for a failure of the device.
    """

    records: list[Any]
    settings: np.ndarray
    block: Block
    explain_failure: Callable[[Exception], TrainingError]

    @property
    def batch_size(self) -> int:
        return self.block.layout.rows

    def __len__(self) -> int:
        return len(self.settings)

    def read(self) -> Any:
        """Wait for the device, and return the records as NumPy arrays."""
        return jax.tree.map(lambda *parts: np.concatenate([np.asarray(p) for p in parts])[: len(self)], *self.records)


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
    """A step's programs for one split: for each layout of batch a loop, or a plain one if it is rare.

    `key` must tell the step from any other with the same preflight. The carry is donated.
    """

    def __init__(
        self,
        step: Step,
        key: Hashable,
        split: BoundSplit,
        preflight: Preflight,
        specs: tuple[Any, Any, Any],
        record_bytes: int,
    ) -> None:
        self._step, self._key, self._split, self._specs = step, (key, preflight.key), split, specs
        self._record_bytes, self._devices = record_bytes, split.parts.devices
        # Inside a loop, XLA's CPU back end runs a convolution 5 to 100 times slower unless it is rewritten. The
        # loop is worth having even so: each call must fault in its scratch memory, which costs up to a third.
        self._needs_rewrites = preflight.has_convolution and self._devices.is_cpu
        self._can_loop = not self._needs_rewrites or (split.parts.rewrite_ops and preflight.is_rewritable)
        self._programs: dict[Layout, tuple[Program, bool]] = {}
        self._ready: set[Layout] = set()
        for layout in split.source.layouts:
            self._program(layout)

    def capacity(self, layout: Layout) -> int:
        """The most steps in a call."""
        fitting = _MOST_BYTES_PER_CALL // (4 * layout.rows + self._record_bytes)
        in_a_chunk = _MOST_STEPS if self._split.source.resident else _BYTES_PER_CHUNK // bytes_of(layout.specs())
        return 1 if layout.is_rare else max(1, min(fitting, in_a_chunk, _MOST_STEPS))

    def _program(self, layout: Layout) -> tuple[Program, bool]:
        """Return the program for this layout of batch, and whether it runs many steps per call."""
        if layout not in self._programs:
            is_loop = self._can_loop and not layout.is_rare and not is_eager()
            self._programs[layout] = self._compile(layout, is_loop), is_loop
            if len(self._programs) == _MANY_SHAPES:
                warn(
                    f"The {describe(self._split.name, 'batches')} have come in {_MANY_SHAPES} shapes, and each new one "
                    "must be compiled. Pad them to a few sizes, such as powers of two."
                )
        return self._programs[layout]

    def _compile(self, layout: Layout, is_loop: bool) -> Program:
        (carry, constants, setting), parts, devices = self._specs, self._split.parts, self._devices

        def step(carry: Any, constants: Any, batch: Any, setting: Any) -> Any:
            return self._step(carry, constants, without_spare_rows(batch, layout.specs()), setting)

        if is_eager():
            return Eager(_single(step))
        inputs = self._loop_inputs(layout) if is_loop else (jax.tree.map(devices.sent, layout.specs()), setting)
        function, arguments = (_looped if is_loop else _single)(step), (carry, constants, *inputs)
        leaves, tree = jax.tree.flatten(arguments)
        return parts.programs.get(
            (self._key, devices, layout, tree, tuple(leaves)),
            lambda: compile_program(
                trace(function, arguments, devices, (carry, WHOLE), donate_first=True),
                parts.rewrite_ops,
                only_rewritten=is_loop and self._needs_rewrites,
            ),
        )

    def _loop_inputs(self, layout: Layout) -> tuple[Any, ...]:
        resident, steps, setting = self._split.source.resident, self.capacity(layout), self._specs[2]
        data = resident.specs if resident else jax.tree.map(lambda s: self._devices.sent(s, 1), layout.specs(steps))
        places = jax.ShapeDtypeStruct((steps, layout.rows) if resident else (steps,), np.uint32)
        return data, places, jax.ShapeDtypeStruct((steps, *setting.shape), setting.dtype), COUNTER

    def wait_for_compilation(self, layout: Layout) -> bool:
        """Wait a moment, and return whether every process has compiled this layout. All must call it together."""
        if layout not in self._ready and not self._devices.team.any("compiling", not self._is_compiled(layout)):
            self._ready.add(layout)
        return layout in self._ready

    def _is_compiled(self, layout: Layout) -> bool:
        program, is_loop = self._program(layout)
        is_compiled = program.is_ready()
        if is_compiled and is_loop and self._needs_rewrites and program.failed:
            self._programs[layout] = self._compile(layout, is_loop=False), False
            return False
        return is_compiled

    def dispatch(self, carry: Any, constants: Any, block: Block, settings: np.ndarray) -> tuple[Any, Call]:
        """Start the block's steps, each with its line of `settings`, and return without waiting."""
        try:
            return self._dispatch(carry, constants, block, settings)
        except (jax.errors.JaxRuntimeError, ValueError) as error:  # A call that is not queued fails at once.
            raise self._explain_failure(error) from error

    def _explain_failure(self, error: Exception) -> TrainingError:
        name = self._split.name
        from_another_process = self._devices.team.blame(error)
        return from_another_process or SyncError(
            f"The device failed on {name!r}: {type(error).__name__}: {error}", name
        )

    def _dispatch(self, carry: Any, constants: Any, block: Block, settings: np.ndarray) -> tuple[Any, Call]:
        (program, is_loop), records = self._program(block.layout), []
        if is_loop:
            capacity = self.capacity(block.layout)
            lines = _filled(block.indices, capacity, np.uint32), _filled(settings, capacity, settings.dtype)
            data = block.data() if self._split.source.resident else self._devices.send(block.data(), axis=1)
            carry, record = program(carry, constants, data, *lines, np.uint32(len(block)))
            return carry, Call([record], settings, block, self._explain_failure)
        for step, setting in enumerate(settings):
            carry, record = program(carry, constants, self._devices.send(block.batch(step)), setting)
            records.append(record)
            if self._devices.mesh and step >= _MOST_QUEUED:
                jax.block_until_ready(records[step - _MOST_QUEUED])
        return carry, Call(records, settings, block, self._explain_failure)


def _filled(lines: np.ndarray, capacity: int, dtype: Any) -> np.ndarray:
    filled = np.empty((capacity, *lines.shape[1:]), dtype)
    filled[: len(lines)] = lines
    return filled
