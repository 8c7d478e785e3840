"""What must be the same for a fit to go on from a checkpoint."""

import functools
import hashlib
import inspect
import json
from collections.abc import Callable, Collection, Iterator
from itertools import count, repeat
from pathlib import Path
from typing import Any

import jax
import numpy as np

from fitkit.adapters.base import dotted
from fitkit.base import jsontext
from fitkit.callbacks.base import Callback
from fitkit.loop.fit import Fit
from fitkit.parallel.codec import stored_names
from fitkit.storage.named_arrays import describe
from fitkit.storage.run_directory import versions

TRACES = {
    "forward": "the model, loss or metrics compute something else: a layer's setting, a function or a constant changed",
    "update": "the optimizer computes something else: one of its arguments changed",
}

# Raise it when fitkit traces an unchanged program in another way. The stored runs' tests fail until then.
TRACE_VERSION = 1
BUILD_DIGITS = 16


@functools.cache
def _build() -> str:
    """Return a digest of fitkit's source and the versions. Within one build, another trace is another program."""
    digest = hashlib.sha256(json.dumps(versions()).encode())
    for path in sorted(Path(__file__).parent.parent.rglob("*.py")):
        digest.update(path.read_bytes())
    return digest.hexdigest()[:BUILD_DIGITS]


def keyed_callbacks(callbacks: list[Callback]) -> dict[str, Callback]:
    """Those that keep state, by class name, and by number if there are several of a class."""
    keyed: dict[str, Callback] = {}
    for callback in callbacks:
        if type(callback).get_state is not Callback.get_state:
            name = type(callback).__name__
            keys = (f"{name} {number}" if number > 1 else name for number in count(1))
            keyed[next(key for key in keys if key not in keyed)] = callback
    return keyed


def defaults_of(function: Callable[..., Any]) -> dict[str, Any]:
    parameters = inspect.signature(function).parameters.values()
    return {parameter.name: parameter.default for parameter in parameters if parameter.default is not parameter.empty}


def callback_defaults(callbacks: list[Callback]) -> dict[str, Any]:
    return {f"callback {key}": defaults_of(type(callback)) for key, callback in keyed_callbacks(callbacks).items()}


def callback_facts(callbacks: list[Callback]) -> dict[str, Any]:
    """Trackers are left out: they do not affect training, so they may come and go."""
    return {
        f"callback {key}": {name: getattr(callback, name) for name in callback._resume_settings} or "present"
        for key, callback in keyed_callbacks(callbacks).items()
        if not callback.is_observer
    }


def identity(fit: Fit, settings: dict[str, Any], callbacks: list[Callback]) -> dict[str, Any]:
    """Return JSON. `settings` are the trainer's and the compiled model's."""
    parts, schedule = fit.learner.split.parts, fit.plan.schedule
    facts = {
        **settings,
        "epochs": fit.plan.epochs,
        **schedule.describe(),
        "classes": stored_names(parts.vocabulary.classes, "y"),
    }
    facts["64-bit mode"] = jax.dtypes.canonicalize_dtype(float) == np.float64
    transient = parts.adapter.transient_names()
    arrays = {name: leaf for name, leaf in parts.adapter.named_arrays().items() if name not in transient}
    facts |= {f"model {name}": describe(leaf) for name, leaf in arrays.items()}
    if parts.update.trainable is not None or fit.learner.update.lr_scales:
        paths = map(dotted, fit.learner.preflight.model.blueprint.param_paths)
        facts |= {
            f"rate of {path}": scale
            for path, scale in zip(paths, fit.learner.update.lr_scales or repeat(1.0), strict=False)
        }
    for part in fit.parts:
        facts |= part.split.source.facts
    facts |= callback_facts(callbacks)
    # A stream's first batch may differ, and so may the mesh that a module's own constraints name.
    shapes = f"{fit.learner.split.source.layouts[0].leaves}{parts.devices.user_mesh or ''}"
    traces: dict[str, Any] = {
        "build": _build() + shapes,
        "forward": fit.learner.preflight.digest(),
        "update": fit.learner.update_digest(),
    }
    traces |= {"version": TRACE_VERSION, "packages": versions()}
    return _as_json({"facts": facts, "traces": traces})


def _as_json(value: Any) -> Any:
    return json.loads(json.dumps(jsontext.spell_non_finite(value), default=repr))


def _with_defaults(before: dict[str, Any], after: dict[str, Any], defaults: dict[str, Any]) -> dict[str, Any]:
    """Fill in the recorded facts: a setting that did not exist yet had its default, also among a callback's."""
    filled = {key: defaults[key] for key in after if key in defaults and not key.startswith("callback ")} | before
    for key, settings in after.items():
        if key.startswith("callback ") and key in before and isinstance(settings, dict):
            recorded = before[key] if isinstance(before[key], dict) else {}
            filled[key] = _with_defaults(recorded, settings, defaults[key])
    return filled


def differences(
    stored: dict[str, Any], now: dict[str, Any], defaults: dict[str, Any], ignored: Collection[str], *, is_last: bool
) -> Iterator[str]:
    """Yield, in words, each difference between a recorded fit and this one, but for the `ignored` facts."""
    after = now["facts"]
    before = _with_defaults(stored["facts"], after, _as_json(defaults))
    can_extend = (
        is_last and before["schedule"] == after["schedule"] == "constant" and after["epochs"] > before["epochs"]
    )
    changed = [key for key in {**before, **after} if before.get(key) != after.get(key) and key not in ignored]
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
        yield from (meaning for key, meaning in TRACES.items() if stored["traces"][key] != now["traces"][key])
