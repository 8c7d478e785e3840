"""Doubts about classes that fitkit found in the labels: whether each is a class, and which of two is the positive."""

import re

import numpy as np

from fitkit.base.text import plain_spelling
from fitkit.data.labels import Classes
from fitkit.data.ragged.array import values_of

# What a missing label becomes when it is turned into text.
_MISSING_LABELS = frozenset({"", "nan", "<na>", "null"})

# Words that say by themselves which side of a yes-or-no question they stand for.
_POSITIVE_WORDS = frozenset(
    {"1", "+", "+1", "y", "t", "yes", "true", "pos", "positive", "present"}
    | {"abnormal", "anomaly", "attack", "churn", "defect", "fraud", "malignant", "sick", "spam"}
)
_NEGATIVE_WORDS = frozenset(
    {"0", "-", "-1", "n", "false", "neg", "negative", "absent"}
    | {"background", "benign", "control", "ham", "healthy", "legit", "normal", "ok", "other"}
)
_NEGATION = re.compile(r"(no|non|none|not)([\W_].*)?")
# By convention, a class that is clearly the rarer of two is the positive one.
_MAX_RARE_SHARE = 0.4
_SAMPLED_ROWS = 4096


def stray_label(classes: Classes) -> str | None:
    """Return a clause on a class that seems to be a slip, such as "good " beside "good", or None if there is none."""
    seen: dict[str, str] = {}
    for name in classes:
        if not isinstance(name, str):
            return None
        # As single characters, "a" and "A" are different classes, and a space is one too.
        spelling = name if len(name) == 1 else plain_spelling(name)
        if spelling in _MISSING_LABELS:
            return f"{name!r} seems to mark a missing label"
        bare = spelling.rstrip(".,;").strip("\"'") or spelling
        if bare in seen:
            difference = "spaces or case" if plain_spelling(seen[bare]) == spelling else "punctuation"
            return f"{seen[bare]!r} and {name!r} differ only in {difference}"
        seen[bare] = name
    return None


def is_positive_unclear(classes: Classes, labels: np.ndarray) -> bool:
    """Return whether there are two text classes, and neither their names nor `labels` mark the last as the positive."""
    if len(classes) != 2 or not isinstance(classes[0], str):
        return False
    first, last = map(_leaning, classes)
    if first != last:
        return first > last
    sample = np.asarray(values_of(labels[:: max(1, len(labels) // _SAMPLED_ROWS)]))
    return bool(np.mean(sample == classes[1]) > _MAX_RARE_SHARE)


def _leaning(name: str) -> int:
    """Return 1 for a name that means yes, -1 for one that means no, and 0 for any other."""
    spelling = plain_spelling(name)
    if spelling in _NEGATIVE_WORDS or _NEGATION.fullmatch(spelling):
        return -1
    return int(spelling in _POSITIVE_WORDS)


def positive_class_doubt(score: str, classes: Classes) -> str:
    """Return the sentence that says which class a score takes as the positive one, and why."""
    return f"{score} takes {classes[1]!r} as the positive class, only because it sorts after {classes[0]!r}."
