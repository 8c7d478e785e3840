"""The names of splits, and how scores are keyed, shown and stored. A score is the value of the loss or of a metric."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias, TypeVar

from fitkit.base.jsontext import JsonValue
from fitkit.base.text import printable

TRAIN = "train"
VALID = "valid"
TEST = "test"

# A history keys a validation score by this prefix and the score's name, as in "val_loss".
VALID_PREFIX = "val_"

# A float, or a string for a metric that gives text. The union would make users narrow it before any arithmetic.
ScoreValue: TypeAlias = Any

_Value = TypeVar("_Value")


@dataclass(frozen=True)
class ScoreInfo:
    """How to read a score.

    Attributes:
        name: The name of the loss or the metric.
        higher_is_better: The direction in which the score improves, or None if that is unknown.
        format: The format specification for showing it, such as ".4f".
    """

    name: str
    higher_is_better: bool | None = None
    format: str = ".4f"

    def show(self, value: ScoreValue) -> str:
        """Return the value as text. A number too small or too large for a fixed-point format gets an exponent."""
        if isinstance(value, str):
            return value
        fixed_point_misleads = self.format.endswith("f") and value != 0 and not 1e-3 <= abs(value) < 1e6
        return format(value, ".3e" if fixed_point_misleads else self.format)


def by_history_key(by_split: Mapping[str, Mapping[str, _Value]], named_sets: Sequence[str] = ()) -> dict[str, _Value]:
    """Merge the training and the validation entries under the keys of a history, such as "loss" and "val_loss".

    Each of the `named_sets` has keys such as "news_loss", and the first of them has the "val_" keys too.
    """
    merged = dict(by_split.get(TRAIN, {}))
    for name, value in by_split.get(named_sets[0] if named_sets else VALID, {}).items():
        merged[VALID_PREFIX + name] = value
    for split in named_sets:
        for name, value in by_split.get(split, {}).items():
            merged[f"{split}_{name}"] = value
    return merged


def split_and_name(key: str, named_sets: Sequence[str] = ()) -> tuple[str, str]:
    """Return the split and the plain name of the score that a history has under this key.

    >>> split_and_name("news_loss", ["news", "code"]), split_and_name("val_loss"), split_and_name("loss")
    (('news', 'loss'), ('valid', 'loss'), ('train', 'loss'))
    """
    for split in sorted(named_sets, key=len, reverse=True):
        if key.startswith(f"{split}_"):
            return split, key.removeprefix(f"{split}_")
    if key.startswith(VALID_PREFIX):
        return VALID, key.removeprefix(VALID_PREFIX)
    return TRAIN, key


def without_aliases(entries: Mapping[str, _Value], named_sets: Sequence[str]) -> dict[str, _Value]:
    """Leave out the "val_" keys that only repeat those of the first named set."""
    if not named_sets:
        return dict(entries)
    prefix = f"{named_sets[0]}_"
    aliases = {VALID_PREFIX + key.removeprefix(prefix) for key in entries if key.startswith(prefix)}
    return {key: value for key, value in entries.items() if key not in aliases or key.startswith(prefix)}


def format_scores(scores: Mapping[str, ScoreValue], definitions: Mapping[str, ScoreInfo]) -> list[str]:
    """Return a text such as "loss 0.1234" for each score that has a definition, in the definitions' order."""
    return [printable(f"{key} {info.show(scores[key])}") for key, info in definitions.items() if key in scores]


def score_to_json(value: ScoreValue) -> JsonValue:
    """Return a score as strict JSON holds it. Text is wrapped, so that the text "nan" and the number stay apart."""
    if isinstance(value, str):
        return {"text": value}
    if math.isfinite(value):
        return float(value)
    return str(float(value))


def score_from_json(value: JsonValue) -> ScoreValue:
    """Return the score that `score_to_json` was given."""
    return value["text"] if isinstance(value, dict) else float(value)


def scores_from_json(scores: Mapping[str, JsonValue]) -> dict[str, ScoreValue]:
    """Return the mapping with `score_from_json` applied to each value."""
    return {name: score_from_json(value) for name, value in scores.items()}
