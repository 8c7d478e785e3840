"""Phases: objectives that take turns on each batch, each with parameters and an optimizer of its own."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import NamedTuple

import jax.numpy as jnp

from fitkit.adapters.base import Filter, Module, Weights
from fitkit.base.arguments import whole_number
from fitkit.base.warner import Warner
from fitkit.data.batch import Rows
from fitkit.metrics.names import check_distinct
from fitkit.step.custom_objective import CustomObjective
from fitkit.step.heads import prefixed
from fitkit.step.objective import Objective, Scored, Sums, mean_loss
from fitkit.step.objective_batch import ObjectiveFunction, checked_function
from fitkit.step.optimizers.optimizer import DEFAULT_LR, Optimizer, OptimizerLike, resolve_optimizer
from fitkit.step.pure_model import PureModel, StepKeys

_MOST_REPEATS = 10_000


@dataclass(frozen=True)
class Phase:
    """One of the optimizers that take turns on each batch, for `fk.compile(phases=...)`.

    Each phase sees the update of the one before. The whole module is in training mode in every phase, and only the
    phase's own parameters are updated.

    Args:
        objective: A function `(module, batch)` that returns the phase's loss, as `objective` of `fk.compile` does.
        trainable: A filter for the parameters that this phase updates, such as "critic".
        optimizer: A name, a function from the learning rate to an Optax transformation, or a ready transformation.
        lr: The learning rate. A fit's schedule is that of the first phase, and the others keep their ratio to it.
        weight_decay: The decoupled weight decay of a named optimizer. None means 0.01 for "adamw", and else 0.
        grad_clip: The global norm to which this phase's gradients are clipped. None or 0 turns clipping off.
        repeat: How many updates it makes on each batch, each with a new `batch.key`. Its loss is their mean.

    >>> Phase(lambda module, batch: module.critic(batch.x), trainable="critic", lr=4e-4, repeat=5).repeat
    5
    """

    objective: ObjectiveFunction
    _: KW_ONLY
    trainable: Filter
    optimizer: OptimizerLike = "adamw"
    lr: float = DEFAULT_LR
    weight_decay: float | None = None
    grad_clip: float | None = None
    repeat: int = 1

    def __post_init__(self) -> None:
        checked_function("The objective of a Phase", self.objective)
        whole_number("repeat", self.repeat, most=_MOST_REPEATS)
        if self.trainable is None:
            raise TypeError('A Phase needs a filter for its parameters, such as trainable="critic", but got None.')


class PhaseOptions(NamedTuple):
    """How one phase updates its parameters."""

    name: str
    trainable: Filter
    optimizer: Optimizer
    repeat: int


@dataclass(frozen=True, eq=False)
class Phased(Objective):
    """The objectives of all phases. Calling it scores each at the same parameters, as evaluation and the checks do.

    Attributes:
        phases: Each phase's objective by its name, in their order.
    """

    phases: Mapping[str, CustomObjective] = field(kw_only=True)

    def __call__(self, model: PureModel, weights: Weights, batch: Rows, keys: StepKeys) -> Scored:
        """Return a loss for each phase."""
        by_phase = []
        for turn, objective in enumerate(self.phases.values()):
            by_phase.append(objective(model, weights, batch, keys.for_turn(turn)))
            weights = weights._replace(variables=by_phase[-1].variables)
        return Scored(
            outputs=None,
            variables=weights.variables,
            loss_sums=[scored.loss_sums[0] for scored in by_phase],
            total_weights=[scored.total_weights[0] for scored in by_phase],
            sums=self.joined([scored.sums for scored in by_phase]),
        )

    def use_module(self, module: Module, rows: Rows) -> None:
        for objective in self.phases.values():
            objective.use_module(module, rows)

    @property
    def loss_titles(self) -> list[str]:
        return [objective.title for objective in self.phases.values()]

    def joined(self, by_phase: Sequence[Sums]) -> Sums:
        """Return a step's sums, given each phase's. A term that several phases report gets their names in front."""
        uses = Counter(term for sums in by_phase for term in sums["terms"])
        loss = mean_loss([sums["loss"] for sums in by_phase], [sums["weight"] for sums in by_phase])
        reserved = {name: jnp.zeros_like(loss) for name in self.reserved_terms}
        joined: Sums = {"loss": loss, "weight": jnp.ones_like(loss), "terms": reserved, "metrics": {}}
        joined |= {"heads": {}, "term_weights": {}}
        for phase, sums in zip(self.phases, by_phase, strict=True):
            entry = {"total": sums["loss"], "share": sums["loss"], "weight": sums["weight"]}
            joined["heads"][prefixed(phase, "loss")] = entry
            for term, total in sums["terms"].items():
                name = term if uses[term] == 1 else prefixed(phase, term)
                check_distinct([*joined["terms"], name])
                joined["terms"][name] = total
                joined["term_weights"][name] = sums["term_weights"].get(term, sums["weight"])
        return joined


def resolve_phases(phases: object, warner: Warner) -> tuple[dict[str, CustomObjective], tuple[PhaseOptions, ...]]:
    """Check this argument of `fk.compile`, and return each phase's objective and the options of its updates."""
    if not isinstance(phases, Mapping) or not phases or not all(isinstance(name, str) and name for name in phases):
        raise TypeError(
            f"phases is {phases!r}, but it must be a dict of fk.Phase objects by name, in the order of their turns."
        )
    check_distinct(prefixed(name, "loss") for name in phases)
    objectives = {}
    options = []
    for name, phase in phases.items():
        if not isinstance(phase, Phase):
            raise TypeError(
                f"The phase {name!r} is a {type(phase).__name__}, but it must be fk.Phase(objective, trainable=...)."
            )
        objectives[name] = CustomObjective(function=phase.objective, title=f"The phase {name!r}")
        optimizer = resolve_optimizer(phase.optimizer, phase.lr, phase.weight_decay, phase.grad_clip, warner)
        options.append(PhaseOptions(name, phase.trainable, optimizer, int(phase.repeat)))
    return objectives, tuple(options)
