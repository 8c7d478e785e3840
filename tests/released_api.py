"""Describe the public API as JSON. With a release on the path, it prints the file for `tests/stored/`."""

import dataclasses
import inspect
import json

import fitkit as fk
import fitkit.sklearn


def parameters_of(function):
    """Each parameter's name, kind and default. A default is given as its repr, and as None if there is none."""
    parameters = inspect.signature(function).parameters.values()
    return [[p.name, p.kind.name, None if p.default is p.empty else repr(p.default)] for p in parameters]


def public_objects():
    for module in (fk, fk.losses, fk.metrics, fk.augment, fk.schedules, fitkit.sklearn):
        for name in module.__all__:
            yield f"{module.__name__}.{name}", getattr(module, name)


def is_ours(owner):
    return owner.__module__.startswith("fitkit")


def describe():
    """Return each public name with its parameters, or with None if it is not called, and each class's public bases."""
    names, bases = {}, {}
    objects = dict(public_objects())
    for path, value in objects.items():
        names[path] = parameters_of(value) if inspect.isfunction(value) else None
        if not inspect.isclass(value):
            continue
        bases[path] = [
            base.__name__ for base in value.__mro__[1:] if base.__module__ == "builtins" or base in objects.values()
        ]
        members = {name for owner in value.__mro__ if is_ours(owner) for name in vars(owner)}
        members |= {field.name for field in dataclasses.fields(value)} if dataclasses.is_dataclass(value) else set()
        for name in sorted(members):
            if not name.startswith(("_", "set_fit_", "set_score_")) or name in ("__init__", "__getitem__", "__len__"):
                member = getattr(value, name, None)
                is_called = inspect.isfunction(member) or inspect.ismethod(member)
                names[f"{path}.{name}"] = parameters_of(member) if is_called else None
    return {"names": names, "bases": bases}


if __name__ == "__main__":
    print(json.dumps(describe()))
