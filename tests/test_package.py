import ast
import inspect
import re

import pytest
from helpers import ROOT, examples, output_of, run_examples

import fitkit as fk

PLAIN = {
    "errors",
    "events",
    "interrupt",
    "history",
    "plots",
    "markup",
    "curves",
    "pace",
    "thinning",
    "ticks",
    "trees",
    "dashboard",
    "cli",
    "__main__",
    "results",
    "config",
    "tasks",
    "text",
    "jsontext",
    "arguments",
    "version",
    "scoring",
    "summary",
    "usage",
    "eventlog",
    "run_files",
    "extras",
}
# test_install.py runs the examples of install.md, each with its extra alone.
PAGES = [page for page in sorted(ROOT.glob("docs/*.md")) if examples(page) and page.name != "install.md"]
FACADES = {"trainer", "model", "session", "runner", "api", "sklearn", "__init__"}


def imports(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def level(part):
    return 0 if part in PLAIN else 3 if part in FACADES else 2 if part in ("engine", "callbacks") else 1


def test_imports_point_one_way_and_use_public_apis():
    for path in (ROOT / "fitkit").rglob("*.py"):
        part = path.relative_to(ROOT / "fitkit").parts[0].removesuffix(".py")
        for name in imports(path):
            package, *rest = name.split(".")
            assert "_src" not in rest, (path, name)
            assert not (part in PLAIN and package in ("jax", "flax", "optax")), (path, name)
            if package == "fitkit":
                assert level(rest[0]) <= level(part), (path, name)
                assert (part, rest[0]) != ("callbacks", "engine"), (path, name)
                assert (part, rest[0]) != ("engine", "callbacks") or rest[1] == "base", (path, name)


def test_importing_starts_no_back_end_and_changes_no_setting():
    script = """
        import sys, jax, optax, flax.nnx
        before, loaded = dict(jax.config.values), set(sys.modules)
        from fitkit import *
        assert jax.config.values == before
        jax.config.update("jax_num_cpu_devices", 3)  # Raises once a back end has started.
        print(jax.device_count(), *sorted({name.split(".")[0] for name in set(sys.modules) - loaded}))
    """
    count, *loaded = output_of(script).split()
    assert count == "3"
    assert not {
        "pandas",
        "matplotlib",
        "sklearn",
        "tensorstore",
        "mlflow",
        "tensorboardX",
        "safetensors",
        "textual",
    } & set(loaded)


@pytest.mark.slow
@pytest.mark.parametrize("page", PAGES, ids=lambda p: p.name)
def test_the_examples_in_the_docs_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run_examples(page)


def test_the_reference_has_every_public_name():
    page = (ROOT / "docs" / "api.md").read_text()
    names = [*fk.__all__, *fk.metrics.__all__, *fk.losses.__all__, *fk.augment.__all__, *fk.schedules.__all__]
    for kind in (getattr(fk, name) for name in fk.__all__):
        if inspect.isclass(kind):
            names += [name for name in vars(kind) if not name.startswith(("_", "on_"))]
    assert [name for name in names if not re.search(rf"[`.]{name}\b", page)] == []
