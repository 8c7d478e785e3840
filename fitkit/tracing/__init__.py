"""Reading and rewriting traced JAX programs."""
