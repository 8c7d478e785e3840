"""Telling whether two jaxprs compute the same thing.

Checkpoints store a fingerprint's digest, so the bytes that are hashed here, and their order, are a stored format.
"""

import enum
import hashlib
import importlib.util
import inspect
import os
from collections.abc import Hashable, Iterable
from typing import Any

import jax
import numpy as np
from jax.extend import core

from fitkit.tracing.jaxpr import AnyJaxpr, Atom, constants_of, open_jaxpr

# A program whose constants take more bytes than this is not kept for others to use.
_MAX_SHARED_CONSTANT_BYTES = 1 << 16
# A device array with more values than this is compared by identity, which saves copying it to the host.
_MAX_HASHED_ARRAY_SIZE = 1 << 16

# Building these unions anew for each value of a trace would take longer than hashing it.
_PROGRAMS = core.Jaxpr | core.ClosedJaxpr
_SEQUENCES = tuple | list
_PLAIN_VALUES = int | float | complex | str | bytes | np.dtype | enum.Enum | type | None

_CUSTOM_DERIVATIVE_PREFIXES = ("custom_jvp_call", "custom_vjp_call")
_REMAT_PRIMITIVES = ("checkpoint", "remat2")
# These parameters of those primitives only say how to differentiate, and are new objects in every trace.
_DERIVATIVE_PARAMETERS = {"jvp_jaxpr_fun", "fwd_jaxpr_thunk", "bwd", "out_trees", "policy"}


def _folder_of(package: str) -> str:
    spec = importlib.util.find_spec(package)
    assert spec is not None and spec.submodule_search_locations
    return spec.submodule_search_locations[0] + os.sep


# The derivatives that these libraries give to these functions cannot change while the process runs. Any other may be
# the user's, even if its function is a library's, as with `jax.custom_gradient` or `jax.custom_jvp(jnp.round)`.
_LIBRARY_FOLDERS = tuple(_folder_of(package) for package in ("jax", "optax"))
_KNOWN_DERIVATIVES = {"relu", "relu6", "logaddexp", "_softmax", "logit", "xlogy", "xlog1py", "weighted_logsoftmax"}


class Fingerprint:
    """A hash of every operation, parameter, type and constant of a program, including what its closures captured.

    Args:
        traced: The program.
        will_differentiate: Whether the program's gradient will be used. A trace does not show the rule of a user's
            custom derivative, so a program that has one then matches no other.

    Attributes:
        key: A hashable value that is equal for programs that can share compiled code in this process.
        shareable: False if keeping the program in a cache would keep large arrays or Python callbacks alive.
    """

    def __init__(self, traced: core.ClosedJaxpr, *, will_differentiate: bool = False) -> None:
        self._will_differentiate = will_differentiate
        self._hash = hashlib.blake2b()
        self._constant_bytes = 0
        # The values that cannot be hashed by their content. They become part of `key` themselves.
        self._objects: list[Hashable] = []
        # The nested programs met so far, by their id, each numbered in order of appearance.
        self._program_numbers: dict[int, int] = {}

        self._add(traced)
        self._program_hash = self._hash.copy()
        self._write(sorted(jax.config.values.items()), jax.default_backend())
        self.key = (self._hash.digest(), tuple(self._objects))
        self.shareable = not self._objects and self._constant_bytes <= _MAX_SHARED_CONSTANT_BYTES

    def digest(self) -> str:
        """Return a text that is the same for this program in any process with the same versions of the libraries.

        Unlike `key`, it covers the values of large constants, and does not depend on JAX's settings.
        """
        result = self._program_hash.copy()
        for held in self._objects:
            if isinstance(held, _Identity) and isinstance(held.value, jax.Array):
                result.update(np.asarray(held.value).tobytes())
        return result.hexdigest()[:32]

    def _write(self, *parts: object) -> None:
        self._hash.update(repr(parts).encode())

    def _add(self, value: Any) -> None:
        """Add a constant or a parameter of any type: by its content if possible, and otherwise as an object."""
        if isinstance(value, _PROGRAMS):
            self._add_program(value)
        elif isinstance(value, _SEQUENCES):
            self._write(type(value).__name__, len(value))
            for item in value:
                self._add(item)
        elif isinstance(value, frozenset):
            self._add(sorted(value, key=repr))
        elif isinstance(value, _PLAIN_VALUES):
            self._write(value)
        elif hasattr(value, "dtype") and hasattr(value, "__array__"):
            self._add_array(value)
        elif inspect.isfunction(value) and value.__module__.startswith("jax.") and not value.__closure__:
            self._write(value.__module__, value.__qualname__, value.__code__.co_firstlineno)
        elif isinstance(value, jax.export.Exported) and not self._will_differentiate:
            self._objects.append(_Identity(value))  # Its text holds all of its weights, and would be hashed each call.
        elif callable(value) and not isinstance(value, jax.sharding.Mesh | jax.sharding.AbstractMesh):
            self._objects.append(value if isinstance(value, Hashable) else _Identity(value))
        elif type(value).__module__.startswith("jax") and " at 0x" not in repr(value):
            self._write(value)
        else:
            self._objects.append(_Identity(value))

    def _add_array(self, value: jax.Array | np.ndarray) -> None:
        if isinstance(value, jax.Array) and value.size > _MAX_HASHED_ARRAY_SIZE:
            self._objects.append(_Identity(value))
            return
        is_key = jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key)
        array = np.asarray(jax.random.key_data(value) if is_key else value)
        if array.ndim:
            self._constant_bytes += array.nbytes
        self._write(value.dtype, array.shape)
        self._hash.update(array.tobytes())

    def _add_program(self, program: AnyJaxpr) -> None:
        if id(program) in self._program_numbers:
            self._write("again", self._program_numbers[id(program)])
            return
        self._program_numbers[id(program)] = len(self._program_numbers)
        self._add(constants_of(program))

        jaxpr = open_jaxpr(program)
        variable_numbers: dict[core.Var, int] = {}
        self._add_variables([*jaxpr.constvars, *jaxpr.invars], variable_numbers)
        for equation in jaxpr.eqns:
            self._add_operation(equation)
            self._add_variables([*equation.invars, *equation.outvars], variable_numbers)
        self._add_variables(jaxpr.outvars, variable_numbers)

    def _add_variables(self, variables: Iterable[Atom], numbers: dict[core.Var, int]) -> None:
        """Add a new variable by its type, and give it the next number. A known one is added by that number."""
        for var in variables:
            if isinstance(var, core.Literal):
                self._add(var.val)
                self._write(var.aval)
            elif var in numbers:
                self._write(numbers[var])
            else:
                numbers[var] = len(numbers)
                self._write(var.aval)
        self._write("end")

    def _add_operation(self, equation: core.JaxprEqn) -> None:
        name = equation.primitive.name
        self._write(name)
        has_custom_derivative = name.startswith(_CUSTOM_DERIVATIVE_PREFIXES)
        if has_custom_derivative and self._will_differentiate:
            self._add_custom_derivative(equation)
        has_derivative_parameters = has_custom_derivative or name in _REMAT_PRIMITIVES
        for key, value in sorted(equation.params.items()):
            if has_derivative_parameters and key in _DERIVATIVE_PARAMETERS:
                continue
            self._write(key)
            self._add(value)

    def _add_custom_derivative(self, equation: core.JaxprEqn) -> None:
        # JAX describes the function as "name at path:line".
        source = str(equation.params["call_jaxpr"].jaxpr.debug_info.func_src_info)
        function_name = source.split(" at ")[0]
        if function_name not in _KNOWN_DERIVATIVES or not any(folder in source for folder in _LIBRARY_FOLDERS):
            self._objects.append(object())  # A new object equals no other.
        self._write(function_name)


class _Identity:
    """Compares a value by identity. It holds the value, so that no other object can get the same id."""

    def __init__(self, value: object) -> None:
        self.value = value

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Identity) and other.value is self.value

    def __hash__(self) -> int:
        return id(self.value)
