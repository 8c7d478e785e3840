"""What a callback does that has no effect."""

import pytest
from helpers import hook, level_trainer

import fitkit as fk


def test_an_edit_in_on_steps_is_told():
    def edit(run, steps):
        run.module.weight[...] = run.module.weight[...] + 1

    with pytest.warns(fk.FitWarning, match="edit of 'weight' in on_steps is lost.*on_interval") as told:
        level_trainer().fit(2, callbacks=[hook(on_steps=edit)])
    assert len(told) == 1


def test_an_edit_at_an_interval_is_not_blamed_on_on_steps():
    def edit(run):
        run.module.weight[...] = run.module.weight[...] + 1

    trainer = level_trainer()
    trainer.fit(1, callbacks=[hook(1, on_interval=edit, on_steps=lambda run, steps: None)])
    assert trainer.model.module.weight[...] == 0


def test_an_attribute_that_would_steer_another_library_is_told():
    trainer = level_trainer()
    trainer.note = "mine"
    with pytest.warns(fk.FitWarning, match=r"Setting Trainer\.lr has no effect"):
        trainer.lr = 0.1
    with pytest.warns(fk.FitWarning, match=r"run\.stop\(\)"):
        trainer.model.stop_training = True
