"""What a data frame knows beyond its values: the names of its columns and rows."""

from typing import Any

import numpy as np

from fitkit.errors import DataError

Columns = tuple[str, ...]


def column_names(x: Any) -> Columns | None:
    names = tuple(map(str, x.columns)) if hasattr(x, "columns") else ()
    return names if names and len(set(names)) == len(names) else None


def in_order(what: str, x: np.ndarray, found: Columns | None, expected: Columns | None) -> np.ndarray:
    """Arrange named columns as the model was trained on them. Unnamed ones are taken as they come."""
    if found is None or expected is None or found == expected:
        return x
    if missing := [name for name in expected if name not in found]:
        raise DataError(f"The {what} lack the columns {missing}, which the model was trained on. Add or rename them.")
    return x[:, [found.index(name) for name in expected]]


def check_same_rows(x: Any, name: str, other: Any) -> None:
    first, second = (getattr(value, "index", None) for value in (x, other))
    if hasattr(first, "equals") and hasattr(second, "equals") and not first.equals(second):  # type: ignore[union-attr]
        raise DataError(
            f"x and {name} have different indexes, so their rows may not belong together. Align them with "
            f"{name}.loc[x.index], or pair them by position with {name}.to_numpy()."
        )
