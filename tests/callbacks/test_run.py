"""A user's callback can do all that the built-in ones do, through the public `Run`."""

import jax.numpy as jnp
import optax
import pytest
from helpers import Level, hook, level_trainer, mean_output, quiet, zeros

import fitkit as fk


def test_a_run_says_whether_it_is_a_fit_or_an_evaluation():
    seen = []
    trainer = level_trainer(valid=zeros(2), callbacks=[hook(on_steps=lambda run, steps: seen.append((run, steps)))])
    trainer.fit(1)
    trainer.evaluate()
    assert all(isinstance(run, fk.Run) and isinstance(steps, fk.Steps) for run, steps in seen)
    assert (seen[0][0].kind, seen[-1][0].kind) == ("fit", "evaluation")


@pytest.mark.parametrize(("optimizer", "last_step"), [(True, 1.5), (False, 1.875)])
def test_a_snapshot_restores_the_weights_and_on_request_the_momentum(optimizer, last_step):
    """With a gradient of 1 and momentum 0.5, the steps are 1, 1.5, 1.75 and 1.875."""
    snapshots = []

    def go_back(run):
        if run.step == 1:
            snapshots.append(run.snapshot(optimizer=optimizer))
        if run.step == 3:
            run.restore(snapshots[0])

    model = fk.compile(Level(), loss=mean_output, optimizer=lambda lr: optax.sgd(lr, momentum=0.5), lr=1.0)
    quiet(model, zeros(4), batch_size=1).fit(1, callbacks=[hook(1, on_interval=go_back)])
    assert model.module.weight[...] == -1 - last_step


def test_a_snapshot_is_refused_while_the_weights_are_on_the_device():
    with pytest.raises(ValueError, match=r"on_steps.*on_interval"):
        level_trainer().fit(1, callbacks=[hook(on_steps=lambda run, steps: run.snapshot())])


def test_a_snapshot_is_refused_in_an_evaluation():
    with pytest.raises(ValueError, match="Only a fit"):
        level_trainer(callbacks=[hook(on_evaluate_begin=lambda run: run.snapshot())]).evaluate(zeros(2))


def test_a_users_callback_can_recover_from_a_divergence():
    class StartOver(fk.Callback):
        def on_fit_begin(self, run):
            self.start = run.snapshot()

        def on_divergence(self, run, error):
            run.restore(self.start)
            return True

    model = fk.compile(Level(), loss=lambda o, t: o + jnp.where(o < -2.5, jnp.nan, 0), optimizer="sgd", lr=1.0)
    history = quiet(model, zeros(5), batch_size=1).fit(1, callbacks=[StartOver()]).history
    assert history.steps["loss"].tolist() == [0, -1, -2, 0, -1]


def test_a_validation_within_an_epoch_fires_the_hooks_of_one_at_its_end():
    events = []
    listener = hook(
        on_split_begin=lambda run, split: events.append(("begin", split, run.is_mid_epoch)),
        on_steps=lambda run, steps: steps.split == "valid" and events.append(("steps", "valid", run.is_mid_epoch)),
        on_split_end=lambda run, split, scores: events.append(("end", split, run.is_mid_epoch)),
    )
    level_trainer(valid=zeros(1), validate_every_steps=3).fit(1, callbacks=[listener])
    assert [event for event in events if event[1] == "valid"] == [
        (name, "valid", is_mid_epoch) for is_mid_epoch in (True, False) for name in ("begin", "steps", "end")
    ]


@pytest.mark.parametrize(
    "callback",
    [fk.EarlyStopping(), fk.ReduceLROnPlateau(), fk.RecalibrateBatchNorm(), fk.Rollback(), fk.TimeLimit(1)],
    ids=lambda callback: type(callback).__name__,
)
def test_a_built_in_callback_lets_an_evaluation_run_before_any_fit(callback):
    assert level_trainer(valid=zeros(2), callbacks=[callback]).evaluate()["loss"] == 0


def test_an_error_in_on_divergence_leaves_the_trainer_at_the_modules_step():
    def fail(run, error):
        raise KeyError("no snapshot")

    model = fk.compile(Level(), loss=lambda o, t: o + jnp.where(o < -2.5, jnp.nan, 0), optimizer="sgd", lr=1.0)
    trainer = quiet(model, zeros(5), batch_size=1)
    with pytest.raises(KeyError) as caught:
        trainer.fit(1, callbacks=[hook(on_divergence=fail)])
    assert trainer.state.step == len(trainer.history.steps["loss"]) == -model.module.weight[...] == 3
    assert any("NonFiniteLossError" in note for note in caught.value.__notes__)
