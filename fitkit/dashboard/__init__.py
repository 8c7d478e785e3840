"""The full-screen view of a run. It sees events only, and imports no JAX; only it imports Textual."""
