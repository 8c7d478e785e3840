"""Small tools with no JAX: argument checks, text, JSON, files and the names of a run's parts."""
