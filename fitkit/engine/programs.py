"""Compiling programs side by side, and remembering them."""

import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable
from concurrent.futures import Future
from typing import Any

import jax
from jax.extend import core

from fitkit.engine.fingerprint import Fingerprint


class Program:
    """A function that is being compiled in the background. Calling it waits for that."""

    def __init__(self, lowered: Any) -> None:
        self._compiled: Future[Any] = Future()
        self._thread = threading.Thread(target=self._compile, args=(lowered,), name="fitkit-compile")
        self._thread.start()

    def _compile(self, lowered: Any) -> None:
        try:
            self._compiled.set_result(lowered.compile())
        except BaseException as error:
            self._compiled.set_exception(error)

    @property
    def failed(self) -> bool:
        return self._compiled.done() and self._compiled.exception() is not None

    def is_ready(self) -> bool:
        """Wait, but so briefly that the caller can answer a stop meanwhile."""
        self._thread.join(0.1)
        return self._compiled.done()

    def __call__(self, *arguments: Any) -> Any:
        return self._compiled.result()(*arguments)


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


def compile_program(function: Callable[..., Any], *specs: Any, donate_first: bool = False) -> Program:
    traced, result = jax.make_jaxpr(function, return_shape=True)(*specs)
    return compile_traced(traced, result, specs, donate_first=donate_first)


def compile_traced(traced: core.ClosedJaxpr, result: Any, specs: Any, *, donate_first: bool = False) -> Program:
    """Compile a trace, unless an equal one has been compiled before."""
    result_tree = jax.tree.structure(result)

    def replay(*arguments: Any) -> Any:
        return jax.tree.unflatten(result_tree, core.jaxpr_as_fun(traced)(*jax.tree.leaves(arguments)))

    def make() -> Program:
        return Program(jax.jit(replay, donate_argnums=(0,) if donate_first else ()).lower(*specs))

    fingerprint = Fingerprint(traced)
    if not fingerprint.shareable:
        return make()
    return _SHARED.get((fingerprint.key, jax.tree.structure(specs), result_tree, donate_first), make)
