"""Each script in examples/ runs as it is, gives no warning, and reaches the result that its docstring states."""

import runpy

import pytest
from helpers import ROOT

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("error")]


def run_example(name):
    """Run a script in this process, which saves the time of its imports, and return its global variables."""
    return runpy.run_path(str(ROOT / "examples" / f"{name}.py"), run_name="__main__")


def test_the_pinn_finds_the_exact_solution():
    assert run_example("pinn")["error"] < 0.005
