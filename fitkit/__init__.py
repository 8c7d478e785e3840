"""The fit() that JAX lacks. `api.py` lists the public names.

They are imported on first use, so that the `fitkit` command and the dashboard's process start without JAX.
"""

import importlib.util
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from fitkit.api import *  # noqa: F403
else:

    def __getattr__(name: str) -> Any:
        if name.isidentifier() and importlib.util.find_spec(f"fitkit.{name}"):
            return importlib.import_module(f"fitkit.{name}")
        api = importlib.import_module("fitkit.api")
        globals().update({public: getattr(api, public) for public in (*api.__all__, "__all__")})
        if name not in globals():
            raise AttributeError(f"module 'fitkit' has no attribute {name!r}")
        return globals()[name]

    def __dir__() -> list[str]:
        return __getattr__("__all__")
