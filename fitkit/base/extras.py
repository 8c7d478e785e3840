"""Optional packages, imported on first use."""

import importlib
import importlib.util
from typing import Any


def _missing(module: str, extra: str, why: object) -> ImportError:
    return ImportError(
        f"This needs the package {module.split('.')[0]}, which could not be imported ({why}). "
        f'In your clone of fitkit, run: pip install ".[{extra}]"'
    )


def optional(module: str, extra: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise _missing(module, extra, error) from error


def require(module: str, extra: str) -> None:
    """Check that it is installed, without the cost of importing it."""
    if importlib.util.find_spec(module) is None:
        raise _missing(module, extra, "it is not installed")
