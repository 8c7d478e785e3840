"""Guessing why a column that should hold numbers holds something else."""

import re
from collections.abc import Sequence
from typing import Any

_SAMPLE = 10_000
_PATTERNS = {
    r".*[;\t|].*": 'The file seems to have another separator: read it with sep=";", or whichever it is.',
    r"[-+]?\d{1,3},\d{3}": 'This is a decimal comma, or parts thousands: read it with decimal="," or thousands=",".',
    r"[-+]?[\d. ]*\d,\d+([eE][-+]?\d+)?": 'This looks like a decimal comma: read the file with decimal=",".',
    r"[-+]?\d{1,3}([,'\s]\d{3})+([.,]\d+)?": "The thousands seem to be parted: read the file with thousands=.",
    r"\d{1,4}[-/.]\d{1,2}[-/.]\d{1,4}.*": "This looks like a date: turn it into days since a start, or drop it.",
    r"(?i)|-+|\?|#?n/?a|null|none|missing|#.*!": "This seems to mark a missing value: fill it in, or drop the row.",
    r"\W{1,4}\d[\d.,]*\W?|-?\d[\d.,]*\D{1,5}": "The number has a unit or a sign on it: strip that, and convert it.",
}


def _is_number(value: Any) -> bool:
    try:
        float(value)
    except (TypeError, ValueError):
        return False
    return True


def why_not_numbers(values: Sequence[Any], columns: Sequence[str] = ()) -> tuple[int, str]:
    """The row that best shows the problem, and its likely cause with the fix."""
    bad = [row for row, value in enumerate(values) if value is not None and not _is_number(value)][:_SAMPLE]
    if not bad:
        return 0, "These are numbers stored as text: convert them with .astype(float)."
    row, text = bad[0], str(values[bad[0]]).strip()
    is_rare = len(bad) <= 3 and len(values) > 2 * len(bad)
    unnamed = sum(name.startswith("Unnamed:") for name in columns)
    if unnamed > 1 or (is_rare and row == 0 and not re.search(r"\d", text)):
        return row, "A title row or a row of units may be in the way of the header: read the file with skiprows=."
    if cause := next((cause for pattern, cause in _PATTERNS.items() if re.fullmatch(pattern, text[:100])), None):
        return row, cause
    if is_rare:
        kind = "a row of totals or a footnote" if row >= len(values) - 4 else "a stray note or a header"
        return row, f"The other rows are numbers, so this may be {kind}: drop that row."
    return row, "Encode categories as numbers first, with get_dummies or to_dummies, or drop the column."
