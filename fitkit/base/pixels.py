"""What an image network and the checks agree on: which values count as pixels from 0 to 1."""

# The name that a network gives to its images in a trace, to say that they must run from 0 to 1.
UNIT_PIXELS = "fitkit_unit_pixels"

# Resizing and added noise overshoot a little.
_MARGIN = 0.5


def are_unit_pixels(low: float, high: float) -> bool:
    """Return whether values from `low` to `high` may be pixels from 0 to 1."""
    return not (low < -_MARGIN or high > 1 + _MARGIN)


def pixel_range_message(subject: str, low: float, high: float) -> str:
    """Return what to tell a user whose pixels are not from 0 to 1. `subject` is such as "The images have"."""
    if low < -_MARGIN:
        fix = "If you have normalized them, leave that out."
    else:
        fix = "Divide them by the value of white, as in images / 255."
    return (
        f"{subject} values from {low:.3g} to {high:.3g}, but the network takes pixels from 0 to 1, and normalizes "
        f"them itself. {fix}"
    )
