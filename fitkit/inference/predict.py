"""Outputs and predictions for each row."""

from collections.abc import Generator, Iterator
from contextlib import ExitStack, closing, suppress
from dataclasses import replace
from typing import Any

import jax
import numpy as np

from fitkit.adapters.base import Weights
from fitkit.analysis.prediction_data import PredictionData
from fitkit.analysis.predictions import Predictions, predictions_from
from fitkit.base import tasks
from fitkit.base.arguments import whole_number
from fitkit.base.trees import map_leaves, map_named, name_within
from fitkit.data.batch import Rows
from fitkit.data.dataset import Dataset, SourceDataset, check_dataset, columns_of
from fitkit.data.stream import Data, Stream, allows_nan, is_per_process
from fitkit.data.stream_reader import StreamReader
from fitkit.errors import NoTargets
from fitkit.feeds.multihost import in_every_process
from fitkit.feeds.resident import gather, specs_for
from fitkit.inference.evaluate import Evaluated, Evaluator, joined, labels_of
from fitkit.losses.sums import count_of
from fitkit.parallel.consistency import require_same_weights
from fitkit.parallel.sharding import placed, weight_specs
from fitkit.records.results import Scores
from fitkit.runtime.preflight import COUNTER, initialize
from fitkit.runtime.programs import compile_program, is_eager, trace
from fitkit.runtime.trace_checks import input_checks
from fitkit.step.objective import Forward
from fitkit.step.recipe import Recipe
from fitkit.step.supervised import Head
from fitkit.tracing.fingerprint import Fingerprint


def pieces(data: Data, size: int) -> Generator[Dataset, None, None]:
    """Arrays as one piece, and other data as it is read."""
    if not isinstance(data, Stream | SourceDataset):
        yield data
        return
    with ExitStack() as cleanup:
        if isinstance(data, Stream):
            allow_nan = allows_nan(data)
            batches = (batch for batch, _ in cleanup.enter_context(closing(StreamReader(data))).batches(1, 0))
        else:
            allow_nan = data.allow_nan
            batches = (data.read(slice(start, start + size)) for start in range(0, len(data), size))
        for batch in batches:
            check_dataset(batch, allow_nan=allow_nan)
            yield batch


def inputs_of(recipe: Recipe, data: Data, size: int, *, as_given: bool = False) -> Iterator[Any]:
    """Each piece's, the same in every process."""
    own = (piece.x if as_given else recipe.vocabulary.inputs("inputs", piece) for piece in pieces(data, size))
    return in_every_process(recipe.devices, own, is_joined=is_per_process(data))


def first_piece(data: Data) -> Dataset:
    with closing(pieces(data, 32)) as all_pieces:
        return next(all_pieces)


def predict(recipe: Recipe, data: Data, batch_size: int, method: Any = None) -> Any:
    """All batches have one size, a power of two for short inputs, so few programs serve all lengths.

    The last is filled up by repeating its rows, which cannot affect the others in evaluation mode.
    """
    method = None if method is None else recipe.adapter.method_name(method)
    programs: dict[str, Any] = {}
    parts: list[Any] = []
    team = recipe.devices.team
    require_same_weights(team, recipe.adapter.named_weights)
    for x in inputs_of(recipe, data, batch_size):
        initialize(recipe, x)
        count = count_of(x)
        size = recipe.devices.padded(min(batch_size, max(2, 1 << (count - 1).bit_length())))
        if (key := str(specs_for(Rows(x), size))) not in programs:
            programs[key] = _program(recipe, x, size, method)
        run, check_ids = programs[key]
        check_ids(x)
        for start in range(0, count, size):
            indices = np.arange(start, min(start + size, count))
            share = gather(Rows(x), recipe.devices.share_of(np.resize(indices, size))).x
            with team.collectively("a batch to predict"):
                parts.append((run(share, np.uint32(len(parts))), len(indices)))
                if len(parts) > 1:
                    parts[-2] = jax.device_get(parts[-2])
    return joined([jax.tree.map(lambda a, count=count: np.asarray(a)[:count], outputs) for outputs, count in parts])


def _program(recipe: Recipe, x: Any, size: int, method: str | None) -> tuple[Any, Any]:
    (blueprint, weights), devices = recipe.adapter.split(), recipe.devices
    stored = weight_specs(devices, blueprint, weights)
    forward = Forward(recipe, blueprint, "", count_of(x), method=method, stored=stored)

    def run(weights: Weights, batch: Any, number: Any) -> Any:
        return forward.outputs(weights, batch, np.uint32(0), number)[0]

    if is_eager():
        return lambda *arguments: run(weights, *jax.device_put(arguments)), lambda x: None
    specs = (stored, jax.tree.map(devices.sent, specs_for(Rows(x), size).x), COUNTER)
    own, weights = trace(run, specs, devices), placed(weights, stored)
    jaxpr = own.traced.jaxpr
    check_ids = input_checks(jaxpr.jaxpr, jaxpr.jaxpr.invars[len(jax.tree.leaves(weights)) :], "inputs", x)
    key = (Fingerprint(jaxpr).key, jax.tree.structure((specs, own.traced.out_info)), tuple(jax.tree.leaves(specs)))
    program = recipe.programs.get(key, lambda: compile_program(own, recipe.rewrite_ops))
    return lambda share, number: program(weights, devices.send(share), number), check_ids


def get_preds(recipe: Recipe, name: str, data: Data, batch_size: int, with_x: bool, tta: int) -> Predictions:
    recipe, evaluated = replace(recipe.keeping_metric(), tta=whole_number("tta", tta, least=0)), None
    keep = ("outputs", "losses", "x") if with_x else ("outputs", "losses")
    with suppress(NoTargets):
        evaluator = Evaluator(recipe, name, data, batch_size, keep=keep)
        recipe, evaluated = evaluator.split.recipe, evaluator.run()
    if evaluated is None:
        x = (
            joined([map_leaves(np.array, x) for x in inputs_of(recipe, data, batch_size, as_given=True)])
            if with_x
            else None
        )
        evaluated = Evaluated(Scores({}), predict(recipe, data, batch_size), None, Rows(x))
    outputs, (x, y, weights, _), columns = evaluated.outputs, evaluated.rows, recipe.vocabulary.columns.get("x")
    if isinstance(data, Stream | SourceDataset):
        y = map_named(lambda name, labels: labels_of(recipe, name, labels), "y", y)
    else:
        x, y, weights, columns = (
            data.x,
            recipe.vocabulary.targets("targets", data),
            data.weights,
            columns_of(data).get("x"),
        )
    x, y, weights = (map_leaves(np.array, part) for part in (x if with_x else None, y, weights))
    fields = {"outputs": outputs, "preds": outputs, "decoded": outputs, "targets": y, "x": x, "weights": weights}
    whole = PredictionData(**fields, indices=np.arange(count_of(outputs)), task="several", columns=columns)
    pairs = list(zip(recipe.heads, evaluated.losses or [(None, None)] * len(recipe.heads), strict=True))
    parts = {head.key: _of_head(recipe, head, whole, *losses) for head, losses in pairs}
    if None in parts:
        return predictions_from(parts[None])
    joint: dict[str, Any] = {k: {key: getattr(part, k) for key, part in parts.items()} for k in ("preds", "decoded")}
    parts = {head.key: replace(parts[head.key], loss_weight=head.weight) for head in recipe.heads}
    joint["losses"] = evaluated.losses and sum(head.weight * losses for head, (losses, _) in pairs)
    return predictions_from(replace(whole, parts=parts, **joint))


def _of_head(recipe: Recipe, head: Head, whole: PredictionData, losses: Any, masses: Any) -> PredictionData:
    outputs, targets = head.output(whole.outputs), head.target(whole.targets)
    own = replace(
        whole, outputs=outputs, preds=outputs, decoded=outputs, targets=targets, losses=losses, loss_denominators=masses
    )
    if head.loss is None or not hasattr(outputs, "shape"):
        return own
    task, known = head.loss.task(outputs.shape), recipe.vocabulary.classes
    classes = None if task == "regression" else known.get(name_within("y", head.key), known.get("y"))
    preds, decoded = (
        tasks.probabilities(task, outputs),
        tasks.decode(task, outputs, classes, getattr(targets, "shape", None)),
    )
    if classes and isinstance(classes[0], str) and targets is not None and targets.shape == decoded.shape:
        own = replace(own, targets=labels_of(recipe, head.target_name(whole.targets), targets))
    if task != "regression" and getattr(targets, "dtype", None) == np.bool_ and targets.shape == decoded.shape:
        decoded = decoded.astype(bool)
    if task == "multilabel":
        classes = recipe.vocabulary.columns.get(name_within("y", head.key))
    return replace(own, preds=preds, decoded=decoded, task=task, classes=classes, ignore_index=head.ignore_index)
