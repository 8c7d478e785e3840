"""Telling whether two traced programs compute the same thing."""

import enum
import hashlib
import inspect
import os
from collections.abc import Hashable
from typing import Any

import flax
import jax
import numpy as np
import optax
from jax.extend import core

_MOST_SHARED_CONSTANT_BYTES = 1 << 16
_LIBRARIES = tuple(library.__path__[0] + os.sep for library in (jax, flax, optax))
_DERIVATIVE_RULES = {"jvp_jaxpr_fun", "fwd_jaxpr_thunk", "bwd", "out_trees", "policy"}


class _Identity:
    """Compares by identity, and holds its object so that the identity cannot be reused."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Identity) and other.value is self.value

    def __hash__(self) -> int:
        return id(self.value)


class Fingerprint:
    """Every operation, parameter, type and constant of a program, so whatever its closures captured too.

    `shareable` is False if keeping the program would keep large arrays or Python callbacks alive.
    With `will_differentiate`, a user's custom derivative, which the trace does not show, matches nothing.
    """

    def __init__(self, traced: core.ClosedJaxpr, *, will_differentiate: bool = False) -> None:
        self._will_differentiate = will_differentiate
        self._constant_bytes = 0
        self._digest = hashlib.blake2b()
        self._objects: list[Hashable] = []
        self._seen: dict[int, int] = {}
        self._add(traced)
        self._of_program = self._digest.copy()
        self._write(sorted(jax.config.values.items()), jax.default_backend())
        self.key = (self._digest.digest(), tuple(self._objects))
        self.shareable = not self._objects and self._constant_bytes <= _MOST_SHARED_CONSTANT_BYTES

    def digest(self) -> str:
        """The same in another process, with the same versions. Unlike `key`, it reads large constants."""
        digest = self._of_program.copy()
        for held in self._objects:
            if isinstance(held, _Identity) and isinstance(held.value, jax.Array):
                digest.update(np.asarray(held.value).tobytes())
        return digest.hexdigest()[:32]

    def _write(self, *parts: Any) -> None:
        self._digest.update(repr(parts).encode())

    def _add(self, value: Any) -> None:
        if isinstance(value, core.Jaxpr | core.ClosedJaxpr):
            self._add_program(value)
        elif isinstance(value, tuple | list):
            self._write(type(value).__name__, len(value))
            for item in value:
                self._add(item)
        elif isinstance(value, frozenset):
            self._add(sorted(value, key=repr))
        elif isinstance(value, int | float | complex | str | bytes | np.dtype | enum.Enum | type | None):
            self._write(value)
        elif hasattr(value, "dtype") and hasattr(value, "__array__"):
            self._add_constant(value)
        elif inspect.isfunction(value) and value.__module__.startswith("jax.") and not value.__closure__:
            self._write(value.__module__, value.__qualname__, value.__code__.co_firstlineno)
        elif callable(value) and not isinstance(value, jax.sharding.Mesh | jax.sharding.AbstractMesh):
            self._objects.append(value if isinstance(value, Hashable) else _Identity(value))
        elif type(value).__module__.startswith("jax") and " at 0x" not in repr(value):
            self._write(value)
        else:
            self._objects.append(_Identity(value))

    def _add_constant(self, value: Any) -> None:
        is_key = jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key)
        if isinstance(value, jax.Array) and value.size > _MOST_SHARED_CONSTANT_BYTES:
            self._objects.append(_Identity(value))
            return
        array = np.asarray(jax.random.key_data(value) if is_key else value)
        self._constant_bytes += array.nbytes if array.ndim else 0
        self._write(value.dtype, array.shape)
        self._digest.update(array.tobytes())

    def _add_program(self, program: Any) -> None:
        if id(program) in self._seen:
            self._write("again", self._seen[id(program)])
            return
        self._seen[id(program)] = len(self._seen)
        self._add(list(getattr(program, "consts", ())))
        jaxpr = getattr(program, "jaxpr", program)
        numbers: dict[Any, int] = {}

        def mention(variables: Any) -> None:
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

        mention([*jaxpr.constvars, *jaxpr.invars])
        for equation in jaxpr.eqns:
            self._add_operation(equation)
            mention([*equation.invars, *equation.outvars])
        mention(jaxpr.outvars)

    def _add_operation(self, equation: core.JaxprEqn) -> None:
        name = equation.primitive.name
        self._write(name)
        is_custom = name.startswith(("custom_jvp_call", "custom_vjp_call"))
        if is_custom and self._will_differentiate:
            source = str(equation.params["call_jaxpr"].jaxpr.debug_info.func_src_info)
            if not any(library in source for library in _LIBRARIES):
                self._objects.append(object())
            self._write(source.split(" at ")[0])
        for key, value in sorted(equation.params.items()):
            if not (key in _DERIVATIVE_RULES and (is_custom or name in ("checkpoint", "remat2"))):
                self._write(key)
                self._add(value)
