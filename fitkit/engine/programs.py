"""Compiling programs side by side, and remembering them."""

import functools
import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable
from concurrent.futures import wait
from typing import Any

import jax

from fitkit.cpu import rewrite as cpu
from fitkit.engine.compiler import Compiler
from fitkit.engine.fingerprint import Fingerprint
from fitkit.errors import warn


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


_COMPILER = Compiler()
_SHARED = ProgramCache(64)


def is_eager() -> bool:
    """Under `jax.disable_jit()`, steps run as plain Python."""
    return bool(jax.config.values["jax_disable_jit"])


def trace(function: Callable[..., Any], specs: Any, *, donate_first: bool = False) -> jax.stages.Traced:
    # A new function each time, so that JAX's own cache cannot return a trace with stale closures.
    return jax.jit(lambda *arguments: function(*arguments), donate_argnums=(0,) * donate_first).trace(*specs)


def compile_program(traced: jax.stages.Traced, rewrite_ops: bool = False, *, only_rewritten: bool = False) -> Program:
    """Compile a trace, unless an equal one has been compiled before.

    If the rewrites break, the trace is compiled as it is; with `only_rewritten` the program fails instead.
    """
    arguments, result_tree = traced.args_info[0], jax.tree.structure(traced.out_info)
    donated = tuple(argument.donated for argument in jax.tree.leaves(arguments))
    rewrites = rewrite_ops and jax.default_backend() == "cpu" and cpu.has_work(traced.jaxpr.jaxpr)

    def rewritten(*arguments: Any) -> Any:
        return jax.tree.unflatten(result_tree, cpu.evaluate(traced.jaxpr, jax.tree.leaves(arguments)))

    def make() -> Program:
        if not rewrites:
            return Program(traced.lower().compile)
        try:
            specs = jax.tree.map(lambda argument: jax.ShapeDtypeStruct(argument.shape, argument.dtype), arguments)
            lowered = trace(rewritten, specs, donate_first=any(donated)).lower()
            attempts = [lambda: lowered.compile(cpu.COMPILER_OPTIONS), lowered.compile]
        except Exception as error:
            attempts = [functools.partial(_raise, error)]
        return Program(*attempts) if only_rewritten else Program(*attempts, lambda: traced.lower().compile())

    fingerprint = Fingerprint(traced.jaxpr)
    if not fingerprint.shareable:
        return make()
    return _SHARED.get(
        (fingerprint.key, jax.tree.structure(arguments), result_tree, donated, rewrites, only_rewritten), make
    )


def _raise(error: Exception) -> None:
    raise error


_warned_of_fallback = threading.Event()


def _warn_of_fallback(failure: str) -> None:
    if not _warned_of_fallback.is_set():
        _warned_of_fallback.set()
        warn(
            f"fitkit's CPU rewrites do not work with jax {jax.__version__} here ({failure}). "
            "Results are unaffected, but steps may be slower. Upgrade fitkit, or pass rewrite_ops=False to compile."
        )
