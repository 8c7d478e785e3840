import ast
import re

import pytest
from helpers import ROOT, output_of

PLAIN = {
    "errors",
    "events",
    "interrupt",
    "history",
    "predictions",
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
    "extras",
}
FACADES = {"trainer", "model", "session", "__init__"}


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
        import fitkit
        assert jax.config.values == before
        jax.config.update("jax_num_cpu_devices", 3)  # Raises once a back end has started.
        print(jax.device_count(), *sorted({name.split(".")[0] for name in set(sys.modules) - loaded}))
    """
    count, *loaded = output_of(script).split()
    assert count == "3"
    assert not {"pandas", "matplotlib", "sklearn", "orbax", "mlflow", "tensorboardX", "safetensors"} & set(loaded)


def examples(path):
    return re.findall(r"```python\n(.*?)```", path.read_text(), re.DOTALL)


@pytest.mark.parametrize(
    "page", [p for p in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))] if examples(p)], ids=lambda p: p.name
)
def test_the_examples_in_the_docs_run(page, tmp_path, monkeypatch):
    """Each page goes on from the README's example."""
    monkeypatch.chdir(tmp_path)
    names = {}
    exec(examples(ROOT / "README.md")[0], names)
    assert names["result"].history["val_accuracy"][-1] > 0.95
    for example in examples(page)[page.name == "README.md" :]:
        exec(example, names)
