"""Ready-made networks, as Flax NNX modules."""

__all__: list[str] = []
