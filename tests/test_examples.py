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


def test_the_wgan_covers_every_mode():
    script = run_example("wgan")
    assert script["modes_covered"] == 8
    assert script["share_near"] > 0.65


def test_the_diffusion_model_draws_points_of_both_circles():
    script = run_example("diffusion")
    assert script["share_inner"] + script["share_outer"] > 0.9
    assert abs(script["share_inner"] - script["share_outer"]) < 0.15


def test_the_vae_uses_its_code_and_beats_independent_pixels():
    script = run_example("vae")
    assert script["scores"]["loss"] < 21 < 24 < script["baseline"]
    assert script["scores"]["kl"] > 3


def test_the_student_gains_from_the_teacher():
    accuracies = run_example("distillation")["accuracies"]
    assert accuracies["student with the teacher"] >= accuracies["student alone"] + 0.03


def test_the_balancing_loss_gives_every_expert_work():
    results = run_example("mixture_of_experts")["results"]
    (_, unbalanced_load), (accuracy, load) = results["without balancing"], results["with balancing"]
    assert unbalanced_load.max() > 0.5
    assert load.min() > 0.05
    assert accuracy > 0.93


def test_the_language_model_beats_bigrams_and_logs_samples():
    script = run_example("language_model")
    assert script["bits"] < 2.7 < 3.4 < script["bigram_bits"]
    samples = script["result"].history.logged["sample"]
    assert [(step, len(sample)) for step, sample in samples] == [(400, 80), (800, 80), (1200, 80)]
