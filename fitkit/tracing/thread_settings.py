"""Carrying settings such as `with jax.enable_x64(True)`, which hold in one thread only, into a thread of ours."""

import contextvars
import functools
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from typing import Any, ParamSpec, TypeVar

import jax

from fitkit import compat

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

# The thread guard belongs to one thread at a time, and JAX refuses it to a second.
_NOT_CARRIED = {"jax_thread_guard"}


def with_current_settings(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Return a function for another thread to call once, which runs under the settings that this thread has now.

    These are JAX's options, its current mesh, and Python's context variables, in which `np.errstate` lives.
    """
    wanted = jax.config.values
    mesh = compat.current_mesh()
    variables = contextvars.copy_context()

    def run(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        found = jax.config.values
        with ExitStack() as stack:
            for name, set_option in _context_managers().items():
                if wanted[name] != found[name]:
                    stack.enter_context(set_option(wanted[name]))
            if mesh is not None:
                stack.enter_context(compat.set_mesh(mesh))
            return variables.run(function, *args, **kwargs)

    return run


@functools.cache
def _context_managers() -> dict[str, Callable[[Any], AbstractContextManager[Any]]]:
    """Return each of JAX's public context managers that sets an option, by the option's name."""
    options = jax.config.values.keys() - _NOT_CARRIED
    public = [value for name, value in vars(jax).items() if callable(value) and not name.startswith("_")]
    named = {str(getattr(value, "name", "")): value for value in public}
    managers = {name: value for name, value in named.items() if name in options}
    return {**managers, "jax_disable_jit": jax.disable_jit}
