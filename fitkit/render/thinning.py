"""Fewer points for drawing a long series."""

import numpy as np


def spikes(values: np.ndarray, most: int) -> np.ndarray:
    """The places of about `most` values: both ends, and the lowest and highest of each stretch."""
    if len(values) <= most:
        return np.arange(len(values))
    width = -(-2 * len(values) // most)
    stretches = np.pad(values, (0, -len(values) % width), mode="edge").reshape(-1, width)
    finite, starts = np.isfinite(stretches), np.arange(len(stretches)) * width
    lowest, highest = np.where(finite, stretches, np.inf).argmin(1), np.where(finite, stretches, -np.inf).argmax(1)
    return np.unique(np.concatenate([[0, len(values) - 1], starts + lowest, starts + highest]))


def means(values: np.ndarray, most: int) -> tuple[np.ndarray, np.ndarray]:
    """The middle and the mean of each of at most `most` stretches."""
    if len(values) <= most:
        return np.arange(len(values)), values
    edges = np.linspace(0, len(values), most + 1).astype(int)
    return (edges[:-1] + edges[1:] - 1) / 2, np.add.reduceat(values, edges[:-1], dtype=float) / np.diff(edges)
