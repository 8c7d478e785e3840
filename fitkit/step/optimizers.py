"""The three forms of optimizer, built inside the step from a traced rate, momentum and decay."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
import optax

from fitkit.base.arguments import known_name, number_within, positive_number
from fitkit.losses.rowwise import name_of
from fitkit.losses.sums import as_float
from fitkit.schedules import Schedule

DEFAULT_LR = 1e-3
_DEFAULT_MOMENTUM = 0.9
_DEFAULT_DECAY = {"adamw": 0.01}

Builder = Callable[[Any, Any], optax.GradientTransformation]

# Decay is added to all of them in one way, so Optax's own is off.
_NAMED: dict[str, Builder] = {
    "adamw": lambda lr, momentum: optax.adam(lr, b1=momentum),
    "adam": lambda lr, momentum: optax.adam(lr, b1=momentum),
    "nadam": lambda lr, momentum: optax.nadam(lr, b1=momentum),
    "radam": lambda lr, momentum: optax.radam(lr, b1=momentum),
    "adabelief": lambda lr, momentum: optax.adabelief(lr, b1=momentum),
    "lamb": lambda lr, momentum: optax.lamb(lr, b1=momentum),
    "lion": lambda lr, momentum: optax.lion(lr, b1=momentum, weight_decay=0.0),
    "sgd": lambda lr, _: optax.sgd(lr),
    "rmsprop": lambda lr, _: optax.rmsprop(lr),
    "adagrad": lambda lr, _: optax.adagrad(lr),
    "adafactor": lambda lr, _: optax.adafactor(lr),
}

SETTINGS = ("lr", "momentum", "weight_decay", "grad_clip")


@dataclass(frozen=True)
class Optimizer:
    name: str
    form: Literal["named", "function", "ready"]
    build: Builder
    lr: float | None
    weight_decay: float | None
    grad_clip: float | None

    def require_rate(self, purpose: str) -> float:
        """Return the default rate, or refuse if the optimizer has its rate built in."""
        if self.lr is None:
            raise ValueError(
                f"{purpose} sets the learning rate, but the optimizer is a ready transformation with its rate "
                "built in. Pass a function of the rate instead: optimizer=optax.adam, or "
                "optimizer=lambda lr: optax.sgd(lr, momentum=0.9)."
            )
        return self.lr

    def settings(self, schedule: Schedule, first: int, count: int, scale: float = 1, floor: float = 0) -> np.ndarray:
        """The values of `SETTINGS` for `count` steps, a step per line."""
        rates, momenta = schedule.values(np.arange(first, first + count))
        lines = np.empty((count, len(SETTINGS)), jax.dtypes.canonicalize_dtype(float))
        lines[:, 0] = np.maximum(rates * scale, np.minimum(rates, floor))
        lines[:, 1] = _DEFAULT_MOMENTUM if momenta is None else momenta
        lines[:, 2:] = self.weight_decay or 0, self.grad_clip or 0
        return lines

    def init(self, params: Any, settings: jax.Array) -> Any:
        return self._transformation(settings).init(params)

    def update(
        self,
        params: Any,
        state: Any,
        grads: Any,
        settings: jax.Array,
        loss: jax.Array,
        loss_fn: Any,
        scales: Any = None,
    ) -> tuple[Any, Any]:
        """Return the new parameters and state. Line searches, such as L-BFGS's, use the loss and its function."""
        lr, _, decay, clip = settings
        if self.grad_clip:
            norm = global_norm(grads)
            grads = jax.tree.map(lambda grad: (grad * jnp.minimum(1, clip / norm)).astype(grad.dtype), grads)
        transformation = optax.with_extra_args_support(self._transformation(settings))
        updates, state = transformation.update(
            grads, state, params, value=loss, grad=grads, value_fn=loss_fn or _no_line_search
        )
        if self.form == "named":
            updates = jax.tree.map(lambda u, p: u - lr * decay * p if p.ndim >= 2 else u, updates, params)
        if scales:
            updates = jax.tree.map(jnp.multiply, updates, jax.tree.unflatten(jax.tree.structure(updates), scales))
        return optax.apply_updates(params, updates), state

    def _transformation(self, settings: jax.Array) -> optax.GradientTransformation:
        transformation = self.build(settings[0], settings[1])
        if not _is_transformation(transformation):
            raise TypeError(
                f"The optimizer {self.name} returned a {type(transformation).__name__}, but it must return an "
                "Optax transformation, as `lambda lr: optax.sgd(lr)` does."
            )
        return transformation


def global_norm(grads: Any) -> jax.Array:
    return jnp.sqrt(sum(jnp.sum(abs(as_float(grad)) ** 2) for grad in jax.tree.leaves(grads)))


def _is_transformation(value: Any) -> bool:
    return isinstance(value, optax.GradientTransformation)


def _no_line_search(*_: Any, **__: Any) -> Any:
    raise ValueError("An optimizer with a line search cannot accumulate. Use a larger batch_size instead.")


def resolve_optimizer(optimizer: Any, lr: Any, weight_decay: Any, grad_clip: Any) -> Optimizer:
    if callable(lr):
        raise ValueError("compile takes a constant lr. Pass a schedule to the fit: trainer.fit(n, lr=schedule).")
    lr = positive_number("lr", lr)
    clip = None if grad_clip is None else number_within("grad_clip", grad_clip, 0)
    decay = None if weight_decay is None else number_within("weight_decay", weight_decay, 0)
    if not callable(optimizer) and not _is_transformation(optimizer):
        name = known_name("optimizer", optimizer, _NAMED)
        decay = _DEFAULT_DECAY.get(name, 0.0) if decay is None else decay
        return Optimizer(name, "named", _NAMED[name], lr, decay, clip)
    if decay:
        raise ValueError(
            f"weight_decay is {decay}, but an optimizer of your own is left as given. Name one, as in "
            f'optimizer="adamw", or set the decay there: lambda lr: optax.adamw(lr, weight_decay={decay}).'
        )
    if callable(optimizer):
        return Optimizer(name_of(optimizer), "function", lambda rate, _: optimizer(rate), lr, None, clip)
    ready = Optimizer("transformation", "ready", lambda *_: optimizer, None, None, clip)
    if lr != DEFAULT_LR:
        ready.require_rate(f"lr={lr}")
    return ready
