"""The fit() that JAX lacks.

`fk.compile` joins a JAX model to a loss, an optimizer and metrics, and `fk.Trainer` fits the result to data.

`api.py` lists the public names. They are imported on first use, so that the `fitkit` command and the dashboard's
process start without JAX.
"""

import importlib.util
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from fitkit.api import *  # noqa: F403
else:

    def __getattr__(name: str) -> Any:
        # Submodules come first, so that `from fitkit import cli` does not import the API, and with it JAX.
        if name.isidentifier() and importlib.util.find_spec(f"fitkit.{name}"):
            return importlib.import_module(f"fitkit.{name}")
        api = importlib.import_module("fitkit.api")
        for public_name in (*api.__all__, "__all__"):
            globals()[public_name] = getattr(api, public_name)
        if name not in globals():
            raise AttributeError(f"module 'fitkit' has no attribute {name!r}")
        return globals()[name]

    def __dir__() -> list[str]:
        return __getattr__("__all__")
