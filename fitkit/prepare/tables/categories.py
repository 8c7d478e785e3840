"""Columns of categories, from two to many thousands. Nothing here depends on the target, so it cannot leak."""

import math
import re
from collections import Counter
from dataclasses import dataclass
from datetime import datetime
from functools import cached_property
from typing import ClassVar, Self

import numpy as np

from fitkit.base.text import plain_spelling, short_list
from fitkit.base.warner import Warner
from fitkit.prepare.tables.cells import MISSING_MARKS, Cell, Cells
from fitkit.prepare.tables.numbers import flag_gaps

MOST_ONE_HOT = 20
# The category of the rows that have no value.
MISSING = ""

# Among more categories than get a column each, one with fewer rows than this is too rare to learn from.
_LEAST_ROWS = 3
_SIGNS = 16
# A boolean column with gaps arrives as numbers.
_TRUTHS = {"true": "1", "false": "0"}
_DECIMAL = re.compile(r"(-?)0*(\d+)(?:(\.\d*[1-9])0*|\.0*)?", re.ASCII)


def spelling_of(value: Cell) -> str:
    """Return a value as the text of a category."""
    if isinstance(value, float):
        # With 7 digits, float32 and float64 give the same text.
        return str(int(value)) if value.is_integer() else f"{value:.7g}"
    if isinstance(value, datetime):
        return str(value).removesuffix(" 00:00:00")
    return MISSING if value is None else str(value)


def key_of(spelling: str) -> str:
    """Return what all spellings of a category share. Case and spaces do not count, and "03" and "3.0" are "3"."""
    key = " ".join(spelling.lower().split()) if spelling.isascii() else plain_spelling(spelling)
    if number := _DECIMAL.fullmatch(key):
        return "".join(number.groups(""))
    return MISSING if key in MISSING_MARKS else _TRUTHS.get(key, key)


@dataclass(frozen=True)
class CategoryColumn:
    """Gives each category a row of floats from `codebook`. A rare or unseen category gets zeros.

    Up to 20 categories are one-hot. More get their frequency and then about 16 signs each, from which a network can
    tell them apart. The first `bits` signs spell the category's number, from 1, so that it can also be looked up.

    Attributes:
        name: The column's name.
        categories: The categories, most frequent first, as the training rows mostly spell them. "" is a missing value.
        counts: The number of training rows of each.
        rare: The categories that had too few rows.
    """

    kind: ClassVar[str] = "category"

    name: str
    categories: list[str]
    counts: list[int]
    rare: list[str]

    @classmethod
    def learn(cls, cells: Cells) -> Self:
        """Return the column for these training values."""
        distinct, codes = cells.coded()
        counts: Counter[str] = Counter()
        spellings = {MISSING: MISSING}
        by_spelling = zip((-np.bincount(codes)).tolist(), map(spelling_of, distinct), strict=True)
        for negative_count, spelling in sorted(by_spelling):
            key = key_of(spelling)
            counts[key] -= negative_count
            spellings.setdefault(key, spelling)

        least = _LEAST_ROWS if len(counts) > MOST_ONE_HOT else 1
        keys = sorted(counts, key=lambda key: (-counts[key], key))
        kept = [key for key in keys if counts[key] >= least]
        rare = [spellings[key] for key in keys[len(kept) :]]
        return cls(cells.name, [spellings[key] for key in kept], [counts[key] for key in kept], rare)

    @property
    def bits(self) -> int:
        """How many floats after the first spell the category's number, lowest bit first. It is 0 for one-hot."""
        return len(self.categories).bit_length() if len(self.categories) > MOST_ONE_HOT else 0

    @property
    def width(self) -> int:
        """The number of floats that the column gives."""
        return 1 + max(_SIGNS, self.bits) if self.bits else len(self.categories)

    @property
    def continuous(self) -> int:
        """How many of the first of those floats are quantities, and not flags."""
        return 1 if self.bits else 0

    @cached_property
    def codebook(self) -> np.ndarray:
        """The floats of each category by its number. Row 0, of the rare and the unseen ones, is all zeros."""
        codebook = np.zeros((1 + len(self.categories), self.width), np.float32)
        if not self.bits:
            codebook[1:] = np.eye(self.width)
            return codebook
        numbers = np.arange(1, len(codebook), dtype=np.uint64)
        # The other signs are the middle bits of a multiplicative hash, which sets neighbouring numbers far apart.
        hashes = (numbers * np.uint64(0x9E3779B97F4A7C15)) >> np.uint64(32)
        patterns = numbers | (hashes << np.uint64(self.bits))
        is_set = (patterns[:, None] >> np.arange(self.width - 1, dtype=np.uint64)) & np.uint64(1)
        codebook[1:, 0] = np.log1p(self.counts) / math.log1p(self.counts[0])
        codebook[1:, 1:] = np.where(is_set, 0.5, -0.5)
        return codebook

    @cached_property
    def _numbers(self) -> dict[str, int]:
        frequent = {key_of(spelling): number for number, spelling in enumerate(self.categories, 1)}
        return dict.fromkeys(map(key_of, self.rare), 0) | frequent

    def numbers_of(self, cells: Cells) -> np.ndarray:
        """Return the number of each row's category. It is 0 for a rare one, -1 if unseen and -2 for a new gap."""
        distinct, codes = cells.coded()
        keys = [key_of(spelling_of(value)) for value in distinct]
        return np.array([self._numbers.get(key, -2 if key == MISSING else -1) for key in keys], np.int32)[codes]

    def write(self, cells: Cells, out: np.ndarray, warner: Warner) -> None:
        """Write the rows' floats into `out`, which is (rows, width) and holds zeros."""
        numbers = self.numbers_of(cells)
        known = np.maximum(numbers, 0).astype(np.intp)
        for position, floats in enumerate(self.codebook.T):
            floats.take(known, out=out[:, position], mode="clip")
        flag_gaps(cells, numbers == -2, None, warner)

        unseen = np.flatnonzero(numbers == -1)
        if len(unseen):
            examples = list(dict.fromkeys(spelling_of(cells.value_at(row))[:60] for row in unseen[:100]))
            message = (
                f"{cells.source} has categories in the column {self.name!r} that no training row had, in "
                f"{len(unseen):,} of {len(cells):,} rows: {short_list(examples, 3)}. They count as none of the known "
                f"ones, which are {short_list(self.categories, 5)}. Check their spelling."
            )
            warner.warn("unseen_category", message, subject=self.name)
