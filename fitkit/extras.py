"""Optional packages, imported on first use."""

import importlib
from typing import Any


def optional(module: str, extra: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise ImportError(
            f"This needs the package {module.split('.')[0]}, which could not be imported ({error}). "
            f'In your clone of fitkit, run: pip install ".[{extra}]"'
        ) from error
