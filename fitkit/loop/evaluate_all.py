"""Evaluating named sets in order, and firing the callbacks' hooks as a fit does."""

from collections.abc import Mapping, Sequence

from fitkit.callbacks.base import Callback
from fitkit.data.stream import Data, as_data
from fitkit.errors import DataError
from fitkit.history import History
from fitkit.inference.evaluate import Evaluator
from fitkit.loop.controls import Stopper
from fitkit.loop.hooks import Hooks
from fitkit.records.events import Run, connect
from fitkit.records.results import Evaluation, FitResult, Scores, add_evaluated_sets, new_fit_result


def named_sets(named: object) -> dict[str, Data]:
    """Check the argument of `evaluate_all`, and convert each of its sets."""
    if not isinstance(named, Mapping) or not named or not all(isinstance(name, str) and name for name in named):
        found = f"the names {list(named)}" if isinstance(named, Mapping) else f"a {type(named).__name__}"
        raise DataError(f'evaluate_all needs a dict of named sets, such as {{"test": data}}, but got {found}.')
    return {name: as_data(f"The set {name!r}", data) for name, data in named.items()}


def evaluate_sets(
    evaluators: Sequence[Evaluator],
    run: Run,
    stopper: Stopper,
    callbacks: Sequence[Callback],
    last_fit: FitResult | None = None,
) -> Evaluation:
    """Score each set. A stop leaves out the set that it cuts short, and those after it.

    The scores are also added to the summary of `last_fit`.
    """
    run.splits = {evaluator.split.name: evaluator.split.info(evaluator.preflight) for evaluator in evaluators}
    connect(run, stopper)
    hooks = Hooks(callbacks, run, stopper)
    scores: dict[str, Scores] = {}

    def score_each_set() -> None:
        hooks.begin("on_evaluate_begin")
        hooks.accept()
        for evaluator in evaluators:
            name = evaluator.split.name
            if stopper.meet().should_stop:
                return
            hooks.fire("on_split_begin", name)
            evaluated = evaluator.run(
                lambda steps: hooks.fire("on_steps", steps),
                lambda: stopper.meet().should_stop,
                on_compiling=hooks.show_compiling,
            )
            if evaluated is None:
                return
            scores[name] = evaluated.scores
            hooks.end_split(name, evaluated.scores)
            hooks.fire_logged(evaluator.split.parts.devices.team)

    stopper.attempt(score_each_set)
    stop_reason = None if len(scores) == len(evaluators) else stopper.interrupter.interruption
    summarized = last_fit or new_fit_result(History(), run.model, run.definitions)
    add_evaluated_sets(summarized, run.epoch, run.step, scores)
    result = Evaluation(scores, stop_reason, stopper.error, summarized.summary())
    hooks.end("on_evaluate_end", result)
    stopper.raise_any_error()
    return result
