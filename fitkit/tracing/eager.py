"""Whether steps are traced and compiled, or run as plain Python for a debugger."""

import jax


def is_eager() -> bool:
    """Return True under `jax.disable_jit()`."""
    return bool(jax.config.values["jax_disable_jit"])
