"""Whether models can be averaged, and the classes and columns that they then have together."""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import NoReturn

from fitkit.base.text import short_list
from fitkit.data.frames import Columns
from fitkit.data.labels import Classes
from fitkit.errors import DataError
from fitkit.losses.quantile import Quantile
from fitkit.prepare.base import to_json
from fitkit.runtime.parts import ModelParts
from fitkit.shipping.members import classes_of, last_output_shapes, named_classes, table_of
from fitkit.step.heads import Head, OutputKey

_OUTPUTS_BY_KIND = {"multiclass": "a logit for each class", "binary": "logits of yes or no"}


def require_same_task(members: Sequence[ModelParts]) -> None:
    """Refuse models whose outputs mean different things, or whose tables read different data."""
    _require_same(members, _describe_outputs, "Compile all with the same kind of loss.")
    _require_same(members, _describe_table, "Give each an fk.Table with the same target, or give none of them one.")
    tables = [table for table in map(table_of, members) if table is not None]
    for index, table in enumerate(tables):
        # A table leaves out a column that is the same in all rows of its own fold.
        seen = {*table.columns, *to_json(table)["left_out"]}
        for other_index, other in enumerate(tables):
            if unseen := [name for name in other.columns if name not in seen]:
                _refuse(
                    f"models[{other_index}] takes the columns [{short_list(unseen)}], which the table of "
                    f"models[{index}] has never seen. Learn all tables from frames with the same columns, and leave "
                    "out those that a model is not to use with ignore=."
                )


def joint_columns(members: Sequence[ModelParts]) -> dict[str, Columns]:
    """Return the columns of each array, in the order of the first model that names them."""
    first: dict[str, tuple[int, Columns]] = {}
    for index, parts in enumerate(members):
        for name, own in parts.vocabulary.columns.items():
            first_index, expected = first.setdefault(name, (index, own))
            is_input = name.startswith("x")
            if own != expected and not (is_input and Counter(own) == Counter(expected)):
                fix = "Train all on the same columns" + ("." if is_input else ", in the same order.")
                _refuse(
                    f"models[{first_index}] has the columns [{short_list(expected, 20)}] in {name}, but "
                    f"models[{index}] has [{short_list(own, 20)}]. {fix}"
                )
    return {name: columns for name, (_, columns) in first.items()}


def head_of(parts: ModelParts, key: OutputKey) -> Head:
    """Return the head of one of a model's outputs."""
    return next(head for head in parts.objective.heads if head.key == key)


def classes_by_member(members: Sequence[ModelParts], key: OutputKey) -> list[Classes] | None:
    """Return each model's classes for one output, or None if no model has names for them."""
    named = [named_classes(parts, head_of(parts, key)) for parts in members]
    if not any(named):
        return None
    found = []
    for index, (parts, own) in enumerate(zip(members, named, strict=True)):
        own = own or classes_of(parts, head_of(parts, key), last_output_shapes(parts))
        if own is None:
            _refuse(f"models[{index}] has no classes, unlike the others. Train it or load its weights first.")
        found.append(own)
    return found


def joint_classes(by_member: Sequence[Classes], *, is_binary: bool) -> Classes:
    """Return all classes. A model may lack a few, as it does if its fold had no row of a rare one."""
    counts = Counter(label for own in by_member for label in own)
    widest = max(by_member, key=len)
    if len(widest) == len(counts):
        return widest
    if is_binary or 2 * min(counts.values()) <= len(by_member):
        other = next(own for own in by_member if not set(own) <= set(widest))
        _refuse(
            f"models[{by_member.index(widest)}] has the classes [{short_list(widest)}], but "
            f"models[{by_member.index(other)}] has [{short_list(other)}]. Train all on the same labels. If a class is "
            "so rare that some folds lack it, give each fk.Dataset all of them as classes=."
        )
    are_alike = len({isinstance(label, str) for label in counts}) == 1
    return tuple(sorted(counts) if are_alike else counts)


def _describe_outputs(parts: ModelParts) -> str:
    def describe(head: Head) -> str:
        meaning = _OUTPUTS_BY_KIND.get(head.loss_kind or "", "values")
        if isinstance(head.loss, Quantile) and head.loss.quantiles != 0.5:
            meaning = f"the quantiles {head.loss.quantiles}"
        return meaning if head.key is None else f"{meaning} as {head.key!r}"

    return "gives " + (" and ".join(sorted(describe(head) for head in parts.objective.heads if head.loss)) or "values")


def _describe_table(parts: ModelParts) -> str:
    table = table_of(parts)
    return "has no fk.Table" if table is None else f"has an fk.Table with the target {table.target!r}"


def _require_same(members: Sequence[ModelParts], describe: Callable[[ModelParts], str], fix: str) -> None:
    expected = describe(members[0])
    for index, parts in enumerate(members):
        if describe(parts) != expected:
            _refuse(f"models[0] {expected}, but models[{index}] {describe(parts)}. {fix}")


def _refuse(cause: str) -> NoReturn:
    raise DataError(f"These models cannot be averaged: {cause}")
