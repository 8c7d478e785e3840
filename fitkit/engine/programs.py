"""Compiling programs side by side, and remembering them."""

import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable
from concurrent.futures import Future
from typing import Any

import jax
from jax.extend import core

from fitkit.cpu import rewrite as cpu
from fitkit.engine.fingerprint import Fingerprint
from fitkit.errors import warn


class Program:
    """A function that is being compiled in the background. Calling it waits for that."""

    def __init__(self, compile: Callable[[], Any], fallback: Callable[[], Any] | None = None) -> None:
        self._compiled: Future[Any] = Future()
        self._fell_back_from: Exception | None = None
        self._thread = threading.Thread(target=self._compile, args=(compile, fallback), name="fitkit-compile")
        self._thread.start()

    def _compile(self, compile: Callable[[], Any], fallback: Callable[[], Any] | None) -> None:
        try:
            self._compiled.set_result(compile())
        except Exception as error:
            if fallback is None:
                self._compiled.set_exception(error)
            else:
                self._fell_back_from = error.with_traceback(None)
                self._compile(fallback, None)

    @property
    def failed(self) -> bool:
        return self._compiled.done() and self._compiled.exception() is not None

    def is_ready(self) -> bool:
        """Wait, but so briefly that the caller can answer a stop meanwhile."""
        self._thread.join(0.1)
        return self._compiled.done()

    def __call__(self, *arguments: Any) -> Any:
        compiled = self._compiled.result()
        if self._fell_back_from is not None:
            _warn_of_fallback(self._fell_back_from)
        return compiled(*arguments)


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


_SHARED = ProgramCache(64)


def compile_program(
    function: Callable[..., Any], specs: Any, rewrite_ops: bool = False, *, donate_first: bool = False
) -> Program:
    traced, result = jax.make_jaxpr(function, return_shape=True)(*specs)
    return compile_traced(traced, result, specs, rewrite_ops, donate_first=donate_first)


def compile_traced(
    traced: core.ClosedJaxpr, result: Any, specs: Any, rewrite_ops: bool, *, donate_first: bool = False
) -> Program:
    """Compile a trace, unless an equal one has been compiled before."""
    result_tree = jax.tree.structure(result)
    rewrites = rewrite_ops and jax.default_backend() == "cpu" and cpu.has_work(traced.jaxpr)

    def lower(program: core.ClosedJaxpr) -> Any:
        def replay(*arguments: Any) -> Any:
            return jax.tree.unflatten(result_tree, core.jaxpr_as_fun(program)(*jax.tree.leaves(arguments)))

        return jax.jit(replay, donate_argnums=(0,) if donate_first else ()).lower(*specs)

    def make() -> Program:
        if not rewrites:
            return Program(lower(traced).compile)
        try:
            rewritten = lower(cpu.rewrite(traced))
        except Exception as error:
            plain = lower(traced)
            _warn_of_fallback(error)
            return Program(plain.compile)
        return Program(lambda: rewritten.compile(cpu.COMPILER_OPTIONS), fallback=lambda: lower(traced).compile())

    fingerprint = Fingerprint(traced)
    if not fingerprint.shareable:
        return make()
    return _SHARED.get((fingerprint.key, jax.tree.structure(specs), result_tree, donate_first, rewrites), make)


_warned_of_fallback = threading.Event()


def _warn_of_fallback(error: BaseException) -> None:
    if not _warned_of_fallback.is_set():
        _warned_of_fallback.set()
        warn(
            f"fitkit's CPU rewrites do not work with jax {jax.__version__} here ({type(error).__name__}: {error}). "
            "Results are unaffected, but steps may be slower. Upgrade fitkit, or pass rewrite_ops=False to compile."
        )
