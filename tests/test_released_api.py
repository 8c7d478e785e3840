"""Every released name, argument and default is still there."""

import json

import pytest
from helpers import ROOT
from released_api import describe

RELEASES = [json.loads(path.read_text()) for path in sorted((ROOT / "tests" / "stored").glob("*-api.json"))]


def public(parameters):
    return [parameter for parameter in parameters if not parameter[0].startswith("_")]


def still_accepts(now, released):
    """Positional parameters keep their places, all keep their defaults, and each new one has a default."""
    positional = [[name for name, kind, _ in own if kind.startswith("POSITIONAL")] for own in (released, now)]
    # One that has a new name keeps its place, as long as the old name is still taken as a keyword.
    keywords = {name for name, kind, _ in now if kind == "KEYWORD_ONLY"}
    known = {name for name, _, _ in released}
    for index, (old, new) in enumerate(zip(*positional, strict=False)):
        if old in keywords and new not in known:
            positional[1][index] = old
    defaults = {name: default for name, _, default in now}
    added = [parameter for parameter in now if parameter[0] not in [name for name, _, _ in released]]
    return (
        positional[1][: len(positional[0])] == positional[0]
        and all(name in defaults and default in (None, defaults[name]) for name, _, default in released)
        and all(default is not None or kind.startswith("VAR") for _, kind, default in added)
    )


@pytest.mark.parametrize("release", RELEASES)
def test_every_released_name_is_there(release):
    assert release["names"].keys() - describe()["names"].keys() == set()


@pytest.mark.parametrize("release", RELEASES)
def test_every_released_call_still_binds_with_the_same_defaults(release):
    now = describe()["names"]
    # Only `fk.compile` makes a CompiledModel.
    calls = {name: own for name, own in release["names"].items() if own and name != "fitkit.CompiledModel.__init__"}
    assert [name for name, own in calls.items() if not still_accepts(public(now[name]), public(own))] == []


@pytest.mark.parametrize("release", RELEASES)
def test_every_released_class_keeps_its_bases(release):
    now = describe()["bases"]
    assert [name for name, bases in release["bases"].items() if not set(bases) <= set(now[name])] == []
