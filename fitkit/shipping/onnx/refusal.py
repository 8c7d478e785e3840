"""The error for an operation that has no translation, which names the line of the model that asked for it."""

import itertools
import linecache
import sysconfig
from pathlib import Path
from typing import Any

import jax
from jax.extend import core

_JAX_FOLDER = str(Path(jax.__file__).parent / "_src")
_FITKIT_FOLDER = Path(__file__).parents[2]
_LIBRARY_FOLDERS = (_FITKIT_FOLDER, *(Path(sysconfig.get_path(name)) for name in ("stdlib", "purelib", "platlib")))

_OTHER_FORMAT = 'export to a name that ends in ".jax", which fk.load opens'


class NotCovered(NotImplementedError):
    """The model uses an operation that cannot be written as ONNX.

    Args:
        condition: What is special about this use, if other uses of the operation are covered.

    Attributes:
        equations: The operation, and then the calls and loops around it. Each adds itself as the error passes.
    """

    def __init__(self, condition: str = "") -> None:
        super().__init__(condition)
        self.condition = condition
        self.equations: list[core.JaxprEqn] = []

    def __str__(self) -> str:
        if not self.equations:
            return f"An ONNX export cannot compute {self.condition}. Use another type, or {_OTHER_FORMAT}."
        name = self.equations[0].primitive.name
        if is_random(name):
            problem = f"The model draws random numbers when it predicts ({name}), which an ONNX export cannot repeat."
            advice = "Draw only while training, or pass the noise in as an input"
        elif "callback" in name:
            problem = f"The model calls back into Python ({name}), which an ONNX export cannot do."
            advice = None
        else:
            problem = f"The model uses {' '.join([name, self.condition]).strip()}, which an ONNX export does not cover."
            advice = "Write that step with other operations, or move it out of the model"
        fix = f"{advice}, or {_OTHER_FORMAT}." if advice else "Write that step with jax.numpy."
        return "\n".join([problem, *self._place(), fix])

    def _place(self) -> list[str]:
        """Return the innermost line of the user's own code, or failing that of a library other than JAX."""
        frames = [frame for equation in self.equations for frame in _frames_of(equation)]
        own = [frame for frame in frames if not any(map(Path(frame.file_name).is_relative_to, _LIBRARY_FOLDERS))]
        for frame in own or frames:
            code = linecache.getline(frame.file_name, frame.line_num).strip()
            return [f'  File "{frame.file_name}", line {frame.line_num}, in {frame.function_name}', f"    {code}"]
        return []


def is_random(primitive_name: str) -> bool:
    """Return whether a primitive makes random keys or numbers."""
    return primitive_name.startswith(("random_", "rng_", "threefry"))


def _frames_of(equation: core.JaxprEqn) -> list[Any]:
    """Return the frames outside JAX that led to an equation, from the innermost to the function that was traced.

    Those further out may belong to another call, since JAX reuses a function's trace.
    """
    traceback = equation.source_info.traceback
    frames: list[Any] = traceback.frames if traceback else []
    within = itertools.takewhile(lambda frame: "trace_to_jaxpr" not in frame.function_name, frames)
    return [frame for frame in within if not frame.file_name.startswith(_JAX_FOLDER)]
