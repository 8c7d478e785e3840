"""The form in which saved models and checkpoints hold the names of classes and columns.

In memory the names are a dict by array, such as `{"y['species']": ("cat", "dog")}`. Most models have one array of
inputs, "x", and one of targets, "y". Files then hold that array's names alone, as a list.
"""

from collections.abc import Mapping

from fitkit.parallel.codec import Json


def stored_names(names: Mapping[str, tuple[object, ...]], usual_array: str) -> Json:
    """Return the names as files hold them: a dict by array, or just those of `usual_array`, or None."""
    has_other_arrays = bool(names.keys() - {usual_array})
    return dict(names) if has_other_arrays else names.get(usual_array)


def names_from(stored: Json, usual_array: str) -> dict[str, tuple[Json, ...]]:
    """Return the names that `stored_names` was given."""
    by_array = stored if isinstance(stored, dict) else {usual_array: stored}
    return {array: tuple(names) for array, names in by_array.items() if names}
