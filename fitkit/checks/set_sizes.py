"""Arrays that are taken for separate sets, but that were probably meant to be paired row by row."""

import itertools

from fitkit.base.trees import named_arrays
from fitkit.base.warner import Warner
from fitkit.data.batch import Rows

_LEAST_SUSPICIOUS_RATIO = 0.95


def warn_of_nearly_equal_sets(rows: Rows, warner: Warner) -> None:
    """Warn of two arrays in a whole split whose sizes are close, as after dropping a few rows from only one of them."""
    names = {len(array): name for name, array in reversed(named_arrays(rows.x, rows.y).items())}
    for smaller, larger in itertools.pairwise(sorted(names)):
        if smaller >= _LEAST_SUSPICIOUS_RATIO * larger:
            warner.warn(
                "separate_sets",
                f"{names[larger]} has {larger} rows but {names[smaller]} has {smaller}, so they are taken for separate "
                "sets, and their rows are not paired. If they belong together, give them the same rows.",
            )
