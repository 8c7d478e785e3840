"""Evaluating named sets in order, with the events of a fit."""

from collections.abc import Mapping, Sequence
from typing import Any

from fitkit.callbacks.base import Callback
from fitkit.data.stream import Data, as_data
from fitkit.errors import DataError
from fitkit.history import History
from fitkit.inference.evaluate import Evaluator
from fitkit.loop.hooks import Hooks
from fitkit.parallel.consistency import agreed_stop
from fitkit.records.events import Run
from fitkit.records.results import Evaluation, FitResult, add_evaluated_sets, new_fit_result


def named_sets(named: Any) -> dict[str, Data]:
    if not isinstance(named, Mapping) or not named or not all(isinstance(name, str) and name for name in named):
        found = f"the names {list(named)}" if isinstance(named, Mapping) else f"a {type(named).__name__}"
        raise DataError(f'evaluate_all needs a dict of named sets, such as {{"test": data}}, but got {found}.')
    return {name: as_data(f"The set {name!r}", data) for name, data in named.items()}


def assess(
    evaluators: Sequence[Evaluator],
    run: Run,
    callbacks: Sequence[Callback],
    last_fit: FitResult | None = None,
) -> Evaluation:
    """A stop leaves out the set that it cuts short, and those after it. The scores join `last_fit`'s summary."""
    run.splits = {part.split.name: part.split.info(part.preflight) for part in evaluators}
    hooks, control, scores = Hooks(callbacks, run), run._control, {}
    team = evaluators[0].split.parts.devices.team

    def should_stop() -> bool:
        return agreed_stop(team, run)[0]

    try:
        hooks.begin("on_evaluate_begin")
        for evaluator in evaluators:
            if should_stop():
                break
            hooks.fire("on_split_begin", evaluator.split.name)
            evaluated = evaluator.run(lambda steps: hooks.fire("on_steps", steps), should_stop)
            if evaluated is None:
                break
            scores[evaluator.split.name] = evaluated.scores
            hooks.end_split(evaluator.split.name, evaluated.scores)
    except BaseException as error:
        control.fail(error)
    reason = None if len(scores) == len(evaluators) else control.interruption
    merged = last_fit or new_fit_result(History(), run.model, run.definitions)
    add_evaluated_sets(merged, run.epoch, scores)
    result = Evaluation(scores, reason, control.error, merged.summary())
    hooks.end("on_evaluate_end", result)
    if control.error is not None:
        raise control.error
    return result
