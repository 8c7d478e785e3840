"""The names of splits, and how scores are keyed and shown."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from fitkit.base.text import printable

TRAIN, VALID, TEST = "train", "valid", "test"
VALID_PREFIX = "val_"


@dataclass(frozen=True)
class ScoreInfo:
    """How to read a score. `higher_is_better` is None when the direction is unknown."""

    name: str
    higher_is_better: bool | None = None
    format: str = ".4f"

    def show(self, value: Any) -> str:
        if isinstance(value, str):
            return value
        fixed_point_misleads = self.format.endswith("f") and value != 0 and not 1e-3 <= abs(value) < 1e6
        return format(value, ".3e" if fixed_point_misleads else self.format)


def by_history_key(by_split: Mapping[str, Mapping[str, Any]]) -> dict[str, Any]:
    valid = {VALID_PREFIX + name: value for name, value in by_split.get(VALID, {}).items()}
    return {**by_split.get(TRAIN, {}), **valid}


def shown(scores: Mapping[str, Any], definitions: Mapping[str, ScoreInfo]) -> list[str]:
    return [printable(f"{key} {info.show(scores[key])}") for key, info in definitions.items() if key in scores]


def score_to_json(value: Any) -> Any:
    """Wrap a text score, so that the text "NaN" and the number stay apart."""
    if isinstance(value, str):
        return {"text": value}
    return float(value) if math.isfinite(value) else str(float(value))


def score_from_json(value: Any) -> Any:
    return value["text"] if isinstance(value, dict) else float(value)


def scores_from_json(scores: Mapping[str, Any]) -> dict[str, Any]:
    return {name: score_from_json(value) for name, value in scores.items()}
