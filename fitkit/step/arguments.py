"""Checking the arguments of `fk.compile` that say what is minimised, and refusing combinations with no meaning."""

from collections.abc import Mapping

from fitkit.base.text import short_list
from fitkit.base.warner import Warner
from fitkit.losses.rowwise import name_of
from fitkit.step.custom_objective import CustomObjective
from fitkit.step.heads import LossesLike, LossWeights, MetricsLike, resolve_heads, with_metrics
from fitkit.step.objective import Objective
from fitkit.step.objective_batch import ObjectiveFunction, checked_function
from fitkit.step.optimizers.optimizer import DEFAULT_LR, Optimizer
from fitkit.step.penalties import Penalties, resolve_penalties
from fitkit.step.phases import Phase, Phased, PhaseOptions, resolve_phases
from fitkit.step.supervised import Supervised


def resolve_objective(
    loss: LossesLike | None,
    function: ObjectiveFunction | None,
    phases: Mapping[str, Phase] | None,
    *,
    penalties: Penalties | None,
    metrics: MetricsLike | None,
    loss_weights: LossWeights | None,
    warner: Warner,
) -> tuple[Objective, tuple[PhaseOptions, ...]]:
    """Return the objective, and the options of each phase if it has phases. `function` is the argument `objective`."""
    choices = {"loss": loss, "objective": function, "phases": phases}
    given = [name for name, value in choices.items() if value is not None]
    if len(given) != 1:
        raise TypeError(
            f"compile needs exactly one of loss, objective and phases, but got {' and '.join(given) or 'none'}. Give "
            'loss="cross_entropy" or "mse", say, to compare outputs with targets; penalties= adds further terms to it.'
        )
    checked_penalties = resolve_penalties(penalties)
    if loss is not None:
        return Supervised(with_metrics(resolve_heads(loss, loss_weights), metrics), penalties=checked_penalties), ()
    if loss_weights is not None:
        raise ValueError(f"loss_weights weighs the losses of loss=, but there is {given[0]}=. Multiply them there.")

    objective: Objective
    options: tuple[PhaseOptions, ...] = ()
    if function is not None:
        title = f"The objective {name_of(function)}"
        objective = CustomObjective(
            function=checked_function("objective", function), title=title, penalties=checked_penalties
        )
    elif checked_penalties:
        raise ValueError(
            "With phases, it is not clear whose loss a penalty belongs to. Add it in that phase's objective, and to "
            'see it in the history, return (loss + penalty, {"name": penalty}).'
        )
    else:
        objectives, options = resolve_phases(phases, warner)
        objective = Phased(phases=objectives)
    return objective.with_metrics(metrics) if metrics else objective, options


def refuse_beside_phases(**arguments: object) -> None:
    """Refuse those of these arguments of `fk.compile` that differ from their defaults, since each phase has its own."""
    defaults = {"optimizer": "adamw", "lr": DEFAULT_LR}
    if names := [name for name, value in arguments.items() if value != defaults.get(name)]:
        raise ValueError(f"With phases, each one has its own {short_list(names)}. Pass that to each fk.Phase instead.")


def scheduled_optimizer(phases: tuple[PhaseOptions, ...]) -> Optimizer:
    """Return the optimizer whose learning rate a fit sets. If one has its own built in, no rate can be set at all."""
    optimizers = [phase.optimizer for phase in phases]
    return next((optimizer for optimizer in optimizers if optimizer.lr is None), optimizers[0])
