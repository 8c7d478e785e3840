"""Building `Predictions`: for each row the outputs, the probabilities, the decoded answer and the loss."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import replace

import numpy as np

from fitkit.analysis.prediction_data import SINGLE_LABEL_TASKS, PredictionData
from fitkit.analysis.predictions import Predictions, predictions_from
from fitkit.base import tasks
from fitkit.base.arguments import whole_number
from fitkit.base.trees import PyTree, map_leaves, map_named, name_within
from fitkit.data.batch import Rows
from fitkit.data.dataset import columns_of
from fitkit.data.images.folder_dataset import image_shape_of
from fitkit.data.ragged.array import copy_of
from fitkit.data.series.dataset import inputs_to_keep, target_channels_of
from fitkit.data.source_dataset import SourceDataset
from fitkit.data.stream import Data, Stream
from fitkit.errors import NoTargets
from fitkit.inference.evaluate import Evaluated, Evaluator, HeadLosses, PerRow, labels_of
from fitkit.inference.predict import input_chunks, outputs_for
from fitkit.inference.ragged_rows import joined
from fitkit.inference.single_row import explaining_a_single_row
from fitkit.losses.quantile import median_of, several_quantiles
from fitkit.losses.sums import count_of
from fitkit.prepare.base import has_boolean_target, has_flat_target, inputs_as_given
from fitkit.records.results import Scores
from fitkit.runtime.parts import ModelParts
from fitkit.runtime.probability_outputs import with_probability_outputs
from fitkit.step.heads import Head

_MOST_AUGMENTED_COPIES = 10_000


def get_preds(parts: ModelParts, name: str, data: Data, batch_size: int, with_x: bool, tta: int) -> Predictions:
    """Run the model on every row, as `CompiledModel.get_preds` describes. `name` names the data in errors."""
    if not parts.objective.heads:
        raise ValueError(
            "get_preds reads the outputs as their loss does, but with objective= or phases= there is no such loss. Use "
            "predict(x) for the module's outputs, or evaluate(data) for the scores. To analyse the trained module as "
            "a classifier, say, compile it again: fk.compile(model.module, loss=...).get_preds(data)."
        )
    tta = whole_number("tta", tta, least=0, most=_MOST_AUGMENTED_COPIES)
    objective = replace(parts.objective.without_metrics(), tta=tta, penalties={})
    parts = parts.with_objective(objective)
    keep: Sequence[PerRow] = ("outputs", "losses", "x") if with_x else ("outputs", "losses")
    evaluated = None
    explaining: AbstractContextManager[None] = nullcontext()
    if not isinstance(data, Stream | SourceDataset) and data.y is None:
        explaining = explaining_a_single_row(parts, data.x, method=None)
    with suppress(NoTargets), explaining:
        evaluator = Evaluator(parts, name, data, batch_size, keep=keep)
        evaluated = evaluator.run()
        parts = evaluator.split.parts
    parts = parts.with_objective(with_probability_outputs(objective, parts.squashings))
    if evaluated is None:
        evaluated = _without_targets(parts, data, batch_size, with_x)
    elif parts.preparation is not None and isinstance(data, Stream | SourceDataset):
        x = inputs_as_given(parts.preparation, evaluated.rows.x)  # These inputs have come back from the devices.
        evaluated = replace(evaluated, rows=evaluated.rows._replace(x=x))

    whole = _undecoded(parts, data, evaluated, with_x)
    heads = parts.objective.heads
    losses = evaluated.losses or [HeadLosses()] * len(heads)
    by_head = {head.key: _decoded(parts, head, whole, own) for head, own in zip(heads, losses, strict=True)}
    if None in by_head:
        return predictions_from(by_head[None])
    preds: PyTree = {key: own.preds for key, own in by_head.items()}
    decoded: PyTree = {key: own.decoded for key, own in by_head.items()}
    total_losses: PyTree = None
    if all(own.losses is not None for own in losses):
        total_losses = sum(head.weight * own.losses for head, own in zip(heads, losses, strict=True))
    several = replace(
        whole,
        parts={head.key: replace(by_head[head.key], loss_weight=head.weight) for head in heads},
        preds=preds,
        decoded=decoded,
        losses=total_losses,
    )
    return predictions_from(several)


def _without_targets(parts: ModelParts, data: Data, batch_size: int, with_x: bool) -> Evaluated:
    x = None
    if with_x and isinstance(data, Stream | SourceDataset):
        x = joined([map_leaves(copy_of, chunk) for chunk in input_chunks(parts, data, batch_size, as_given=True)])
    return Evaluated(Scores({}), outputs_for(parts, data, batch_size), rows=Rows(x))


def _undecoded(parts: ModelParts, data: Data, evaluated: Evaluated, with_x: bool) -> PredictionData:
    """Return all outputs, with copies of the rows as the user gave them."""
    if isinstance(data, Stream | SourceDataset):
        labels = map_named(lambda name, encoded: labels_of(parts, name, encoded), "y", evaluated.rows.y)
        rows = evaluated.rows._replace(y=labels)
        columns = parts.vocabulary.columns.get("x")
    else:
        rows = Rows(data.x, parts.vocabulary.targets("targets", data), data.weights)
        columns = columns_of(data).get("x")
    return PredictionData(
        outputs=evaluated.outputs,
        preds=evaluated.outputs,
        decoded=evaluated.outputs,
        targets=map_leaves(copy_of, rows.y),
        x=inputs_to_keep(data, rows.x) if with_x else None,
        weights=map_leaves(copy_of, rows.weights),
        indices=np.arange(count_of(evaluated.outputs)),
        task="several",
        columns=columns,
        target_channels=target_channels_of(data, parts.vocabulary.columns.get("y")),
        index=None if isinstance(data, Stream) else data.index,
        image_shape=image_shape_of(data),
    )


def _decoded(parts: ModelParts, head: Head, whole: PredictionData, losses: HeadLosses) -> PredictionData:
    """Return one head's part of the predictions, with its outputs read as its loss reads them."""
    outputs = head.output(whole.outputs)
    targets = head.target(whole.targets)
    own = replace(
        whole,
        outputs=outputs,
        preds=outputs,
        decoded=outputs,
        targets=targets,
        losses=losses.losses,
        loss_denominators=losses.row_weights,
    )
    if head.loss is None or not hasattr(outputs, "shape"):
        return own
    return own.changed_by_position(lambda data: _read_as_by_loss(parts, head, data, head.target_name(whole.targets)))


def _read_as_by_loss(parts: ModelParts, head: Head, own: PredictionData, name_in_data: str) -> PredictionData:
    """Return one head's data with its task, probabilities and labels. `name_in_data` is that of its targets."""
    assert head.loss is not None
    outputs = own.outputs
    targets: PyTree = own.targets
    task = head.loss.task(outputs.shape)
    target_name = name_within("y", head.key)
    known = parts.vocabulary.classes
    classes_from = target_name if target_name in known else "y"
    classes = None if task == "regression" else known.get(classes_from)
    logits = head.for_loss(outputs)
    preds = tasks.probabilities(task, logits)
    quantiles = several_quantiles(head.loss)
    target_shape = (len(outputs),) if has_flat_target(parts.preparation) else getattr(targets, "shape", None)
    decoded = tasks.decode(task, median_of(logits, quantiles), classes, target_shape)
    if classes and isinstance(classes[0], str) and targets is not None and targets.shape == decoded.shape:
        own = replace(own, targets=labels_of(parts, name_in_data, targets))
    are_boolean = getattr(targets, "dtype", None) == np.bool_ and targets.shape == decoded.shape
    if task != "regression" and (are_boolean or has_boolean_target(parts.preparation)):
        decoded = decoded.astype(bool)
    if task == "multilabel":
        classes = parts.vocabulary.columns.get(target_name)
    return replace(
        own,
        preds=preds,
        decoded=decoded,
        task=task,
        from_logits=head.squashing is None,
        classes=classes,
        ignore_index=head.ignore_index,
        quantiles=quantiles,
        output_columns=parts.vocabulary.columns.get(target_name),
        positive_is_unclear=task in SINGLE_LABEL_TASKS and classes_from in parts.vocabulary.with_unclear_positive,
    )
