"""Are the classes that were found in the labels the ones that the user means, and in the order that they mean?"""

from collections.abc import Iterable

from fitkit.base.trees import PyTree
from fitkit.base.warner import Warner
from fitkit.data.class_names import positive_class_doubt, stray_label
from fitkit.data.encoder import Vocabulary
from fitkit.losses.classification import BinaryCrossEntropy, BinaryFocal
from fitkit.metrics.positive_class import depends_on_positive_class
from fitkit.step.heads import Head


def check_classes(warner: Warner, vocabulary: Vocabulary, heads: Iterable[Head], y: PyTree) -> None:
    """Warn of a class that seems to be a slip, and of a score whose positive class nobody chose. `y` is the targets."""
    for head in heads:
        target = head.target_name(y)
        if target in vocabulary.with_stray_labels:
            classes = vocabulary.classes[target]
            warner.warn(
                "stray_labels",
                f"The labels in {target} name {len(classes)} classes, but {stray_label(classes)}. Correct the labels, "
                "as with .str.strip().str.lower(), or drop those rows, and give the model an output for each class.",
                target,
            )
        if target in vocabulary.with_unclear_positive and (score := _score_of_positive_class(head)):
            first, last = vocabulary.classes[target]
            choice = f"{[last, first]}" if target == "y" else f"{{{head.key!r}: {[last, first]}}}"
            warner.warn(
                "positive_class",
                f"{positive_class_doubt(score, (first, last))} To choose {first!r}, put it last when you first train "
                f"the model: fk.Dataset(x, y, classes={choice}). With an fk.Table, make the target's column boolean.",
                target,
            )


def _score_of_positive_class(head: Head) -> str | None:
    """Return the words for a metric or a loss of this head that treats the positive class differently, or None."""
    for metric in head.metrics:
        if depends_on_positive_class(metric):
            return f"The metric {metric.name!r}"
    if isinstance(head.loss, BinaryFocal) and head.loss.alpha is not None:
        return "The loss's alpha"
    if isinstance(head.loss, BinaryCrossEntropy) and head.loss.pos_weight is not None:
        return "The loss's pos_weight"
    return None
