"""Compiling programs side by side, and remembering them."""

import functools
import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable
from concurrent.futures import wait
from dataclasses import dataclass
from typing import Any

import jax

from fitkit.errors import warn
from fitkit.parallel.devices import Devices
from fitkit.runtime.compiler import Compiler
from fitkit.tracing.cpu import rewrite as cpu
from fitkit.tracing.fingerprint import Fingerprint


class Program:
    """A function that is being compiled in the background, by the first of `attempts` that works."""

    def __init__(self, *attempts: Callable[[], Any]) -> None:
        def compile() -> tuple[Any, str | None]:
            failure = None
            for attempt in attempts[:-1]:
                try:
                    return attempt(), failure
                except Exception as error:
                    failure = failure or f"{type(error).__name__}: {error}"
            return attempts[-1](), failure

        self._compiled = _COMPILER.submit(compile)

    @property
    def failed(self) -> bool:
        return self._compiled.done() and self._compiled.exception() is not None

    def is_ready(self) -> bool:
        """Wait, but so briefly that the caller can answer a stop meanwhile."""
        return self._compiled.done() or bool(wait([self._compiled], 0.1).done)

    def __call__(self, *arguments: Any) -> Any:
        compiled, fell_back_from = self._compiled.result()
        if fell_back_from is not None:
            _warn_of_fallback(fell_back_from)
        return compiled(*arguments)


class Eager(Program):
    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function

    def is_ready(self) -> bool:
        return True

    def __call__(self, *arguments: Any) -> Any:
        return self._function(*jax.device_put(arguments))


class ProgramCache:
    """Keeps the `size` programs that were used last."""

    def __init__(self, size: int) -> None:
        self._size = size
        self._programs: OrderedDict[Hashable, Program] = OrderedDict()
        self._lock = threading.Lock()

    def get(self, key: Hashable, make: Callable[[], Program]) -> Program:
        with self._lock:
            program = self._programs.get(key)
        if program is None or program.failed:
            program = make()
        with self._lock:
            self._programs[key] = program
            self._programs.move_to_end(key)
            while len(self._programs) > self._size:
                self._programs.popitem(last=False)
        return program


WHOLE = "whole on every device"
_COMPILER = Compiler()
_SHARED = ProgramCache(64)


def is_eager() -> bool:
    """Under `jax.disable_jit()`, steps run as plain Python."""
    return bool(jax.config.values["jax_disable_jit"])


@dataclass(frozen=True, eq=False)
class Trace:
    """A spec with no sharding is whole on every device. `results` has specs for the results, or a prefix of them."""

    traced: jax.stages.Traced
    specs: Any
    devices: Devices
    results: Any
    donate_first: bool

    def lower(self) -> jax.stages.Lowered:
        with self.devices.tracing():
            return self.traced.lower()


def _shardings(specs: Any, devices: Devices) -> Any:
    whole = devices.sharding()
    return jax.tree.map(lambda spec: getattr(spec, "sharding", None) or whole, specs)


def trace(
    function: Callable[..., Any], specs: Any, devices: Devices, results: Any = WHOLE, *, donate_first: bool = False
) -> Trace:
    options: dict[str, Any] = {"donate_argnums": (0,) * donate_first}
    if devices.mesh:
        options |= {"in_shardings": _shardings(specs, devices), "out_shardings": _shardings(results, devices)}
    with devices.tracing():
        # A new function each time, so that JAX's own cache cannot return a trace with stale closures.
        traced = jax.jit(lambda *arguments: function(*arguments), **options).trace(*specs)
    return Trace(traced, specs, devices, results, donate_first)


def compile_program(own: Trace, rewrite_ops: bool = False, *, only_rewritten: bool = False) -> Program:
    """Compile a trace, unless an equal one has been compiled before.

    If the rewrites break, the trace is compiled as it is; with `only_rewritten` the program fails instead.
    """
    jaxpr, result_tree, devices = own.traced.jaxpr, jax.tree.structure(own.traced.out_info), own.devices
    rewriter = cpu.rewriter(is_sharded=devices.mesh is not None)
    rewrites = rewrite_ops and devices.is_cpu and rewriter.has_work(jaxpr.jaxpr)

    def rewritten(*arguments: Any) -> Any:
        return jax.tree.unflatten(result_tree, rewriter.evaluate(jaxpr, jax.tree.leaves(arguments)))

    def make() -> Program:
        if not rewrites:
            return Program(own.lower().compile)
        try:
            lowered = trace(rewritten, own.specs, devices, own.results, donate_first=own.donate_first).lower()
            attempts = [lambda: lowered.compile(cpu.COMPILER_OPTIONS), lowered.compile]
        except Exception as error:
            attempts = [functools.partial(_raise, error)]
        return Program(*attempts) if only_rewritten else Program(*attempts, lambda: own.lower().compile())

    fingerprint = Fingerprint(jaxpr)
    if not fingerprint.shareable:
        return make()
    shardings, tree = jax.tree.flatten(_shardings((own.specs, own.results), devices))
    key = (fingerprint.key, tree, result_tree, tuple(shardings), own.donate_first, rewrites, only_rewritten)
    return _SHARED.get(key, make)


def _raise(error: Exception) -> Any:
    raise error


_warned_of_fallback = threading.Event()


def _warn_of_fallback(failure: str) -> None:
    if not _warned_of_fallback.is_set():
        _warned_of_fallback.set()
        warn(
            f"fitkit's CPU rewrites do not work with jax {jax.__version__} here ({failure}). "
            "Results are unaffected, but steps may be slower. Upgrade fitkit, or pass rewrite_ops=False to compile."
        )
