"""The extra terms of a loss are recorded at every step."""

import numpy as np
import pytest
from helpers import Level, hook, logs_of, quiet

import fitkit as fk

TARGETS = np.arange(4, dtype=np.float32)


def with_terms(outputs, targets):
    return outputs, {"level": outputs, "step": targets}


def trainer_with_terms(accumulate=1, **options):
    """Each step lowers the weight by 1."""
    model = fk.compile(Level(), loss=with_terms, optimizer="sgd", lr=1.0, accumulate=accumulate)
    return quiet(model, (TARGETS, TARGETS), batch_size=1, shuffle=False, **options)


def test_each_term_has_a_value_for_each_step_in_the_history_and_the_log(tmp_path):
    trainer = trainer_with_terms(directory=tmp_path)
    history = trainer.fit(2).history
    assert history.steps["level"].tolist() == [0, -1, -2, -3, -4, -5, -6, -7]
    assert history.steps["step"].tolist() == [0, 1, 2, 3] * 2
    assert fk.History.load(tmp_path) == history == trainer.state.history


def test_a_term_is_the_mean_over_the_batches_of_an_accumulated_step():
    assert trainer_with_terms(accumulate=2).fit(1).history.steps["step"].tolist() == [0.5, 2.5]


def test_terms_survive_a_resume(tmp_path):
    def crash(run):
        raise RuntimeError("crash")

    whole = trainer_with_terms(directory=tmp_path / "whole").fit(2)
    with pytest.raises(RuntimeError, match="crash"):
        trainer_with_terms(directory=tmp_path / "cut").fit(2, callbacks=[fk.Checkpoint(3), hook(7, on_interval=crash)])
    resumed = trainer_with_terms(directory=tmp_path / "cut", if_exists="resume").fit(2)
    assert resumed.history == whole.history
    assert logs_of(tmp_path / "cut") == logs_of(tmp_path / "whole")
