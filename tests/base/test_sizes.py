"""An absurd size is refused at once, with its limit. One that only bounds the work costs nothing."""

import pytest
from helpers import Level, hook, level_trainer, quiet, zeros

import fitkit as fk

HUGE = 10**12
REFUSED = {
    "steps": lambda: level_trainer().lr_find(steps=HUGE),
    "tta": lambda: level_trainer().model.get_preds(zeros(4), tta=HUGE),
    "repeats": lambda: level_trainer().model.permutation_importance(zeros(4), repeats=HUGE),
    "accumulate": lambda: fk.compile(Level(), loss="mse", accumulate=HUGE),
    "cycles": lambda: fk.schedules.warm_restarts(0.1, HUGE),
    "padding": lambda: fk.augment.crop(HUGE),
}


@pytest.mark.parametrize("name", REFUSED)
def test_an_absurd_size_is_refused_with_its_limit(name):
    with pytest.raises(ValueError, match=rf"{name} is {HUGE}, but .* at most \d+"):
        REFUSED[name]()


def test_a_number_beyond_any_float_is_refused_by_name():
    with pytest.raises(ValueError, match="lr is a number of about 5000 digits"):
        fk.compile(Level(), loss="mse", lr=10**5000)


@pytest.mark.parametrize("size", [HUGE, 10**30])
@pytest.mark.parametrize("method", ["fit", "fit_one_cycle"])
def test_sizes_that_only_bound_the_work_may_be_huge(tmp_path, method, size):
    callbacks = [
        hook(on_epoch_end=lambda run, scores: run.stop()),
        fk.EarlyStopping(size, monitor="loss"),
        fk.Rollback(retries=size, every_steps=size),
        fk.Checkpoint(size, every_epochs=size, keep_last=size, keep_best=size),
    ]
    options = dict.fromkeys(["batch_size", "steps_per_call", "validate_every", "validate_every_steps"], size)
    trainer = level_trainer(4, zeros(4), directory=tmp_path, progress=True, **options)
    assert getattr(trainer, method)(size, callbacks=callbacks).history.epochs == [1]
    assert trainer.model.predict(zeros(4)[0], batch_size=size).shape == (4,)


def test_a_short_stream_is_not_compiled_for_all_that_accumulate_allows():
    model = fk.compile(Level(), loss="mse", accumulate=1000)
    assert quiet(model, fk.Stream(lambda: iter([zeros(1)] * 2))).fit(1).history["loss"] == [0]
