"""Optional packages, which are imported on first use."""

import importlib
import importlib.util
from types import ModuleType


def import_optional(module: str, extra: str) -> ModuleType:
    """Import and return `module`, or raise an `ImportError` that says to install fitkit's extra `extra`."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise _missing_package_error(module, extra, reason=str(error)) from error


def require(module: str, extra: str) -> None:
    """Raise as `import_optional` does if `module` is not installed, without the cost of importing it."""
    if importlib.util.find_spec(module) is None:
        raise _missing_package_error(module, extra, reason="it is not installed")


def _missing_package_error(module: str, extra: str, reason: str) -> ImportError:
    package = module.split(".")[0]
    return ImportError(
        f"This needs the package {package}, which could not be imported ({reason}). "
        f'In your clone of fitkit, run: pip install ".[{extra}]"'
    )
