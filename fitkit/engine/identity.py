"""What must be the same for a fit to go on from a checkpoint."""

import functools
import hashlib
import json
from collections.abc import Iterator
from itertools import count, repeat
from pathlib import Path
from typing import Any

import jax
import numpy as np

from fitkit import jsontext
from fitkit.callbacks.base import Callback
from fitkit.engine.loop import Fit
from fitkit.engine.selecting import dotted
from fitkit.storage.directory import versions
from fitkit.storage.encoding import stored_names
from fitkit.storage.weights import describe, named_leaves

_TRACES = {
    "forward": "the model, loss or metrics compute something else: a layer's setting, a function or a constant changed",
    "update": "the optimizer computes something else: one of its arguments changed",
}


@functools.cache
def _build() -> str:
    """Traces can be compared only if the very same code made them."""
    digest = hashlib.sha256(json.dumps(versions()).encode())
    for path in sorted(Path(__file__).parent.parent.rglob("*.py")):
        digest.update(path.read_bytes())
    return digest.hexdigest()[:16]


def keyed_callbacks(callbacks: list[Callback]) -> dict[str, Callback]:
    """Those that keep state, by class name, and by number if there are several of a class."""
    keyed: dict[str, Callback] = {}
    for callback in callbacks:
        if type(callback).get_state is not Callback.get_state:
            name = type(callback).__name__
            keys = (f"{name} {number}" if number > 1 else name for number in count(1))
            keyed[next(key for key in keys if key not in keyed)] = callback
    return keyed


def callback_facts(callbacks: list[Callback]) -> dict[str, Any]:
    return {
        f"callback {key}": {name: getattr(callback, name) for name in callback._resume_settings} or "present"
        for key, callback in keyed_callbacks(callbacks).items()
    }


def identity(fit: Fit, settings: dict[str, Any], callbacks: list[Callback]) -> dict[str, Any]:
    """Return JSON. `settings` are the trainer's and the compiled model's."""
    recipe, schedule = fit.learner.split.recipe, fit.plan.schedule
    facts = {**settings, "epochs": fit.plan.epochs, **schedule.describe(), "classes": stored_names(recipe.classes, "y")}
    facts["64-bit mode"] = jax.dtypes.canonicalize_dtype(float) == np.float64
    facts |= {f"model {name}": describe(leaf) for name, leaf in named_leaves(recipe.module).items()}
    if recipe.trainable is not None or fit.learner.rate_scales:
        paths = map(dotted, fit.learner.probe.forward.blueprint.param_paths)
        facts |= {
            f"rate of {path}": scale for path, scale in zip(paths, fit.learner.rate_scales or repeat(1.0), strict=False)
        }
    for part in fit.parts:
        facts |= part.split.source.facts
    facts |= callback_facts(callbacks)
    # A stream's first batch may differ, and so may the mesh that a module's own constraints name.
    shapes = f"{fit.learner.split.source.layouts[0].leaves}{recipe.devices.home or ''}"
    traces = {"build": _build() + shapes, "forward": fit.learner.probe.digest(), "update": fit.learner.update_digest()}
    return json.loads(json.dumps(jsontext.spell_non_finite({"facts": facts, "traces": traces})))


def differences(stored: dict[str, Any], now: dict[str, Any], *, is_last: bool) -> Iterator[str]:
    before, after = stored["facts"], now["facts"]
    can_extend = (
        is_last and before["schedule"] == after["schedule"] == "constant" and after["epochs"] > before["epochs"]
    )
    changed = [key for key in {**before, **after} if before.get(key) != after.get(key)]
    for key in changed:
        if not (key == "epochs" and can_extend):
            yield f"{key}: was {before.get(key, 'absent')}, is now {after.get(key, 'absent')}"
    is_explained = any(
        key.startswith(
            ("model", "train data", "batch", "loss", "metrics", "optim", "64", "precision", "rate of", "augment")
        )
        for key in changed
    )
    if stored["traces"]["build"] == now["traces"]["build"] and not is_explained:
        yield from (meaning for key, meaning in _TRACES.items() if stored["traces"][key] != now["traces"][key])
