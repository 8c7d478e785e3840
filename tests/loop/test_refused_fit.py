"""A fit that is refused before its first step changes nothing."""

import numpy as np
import pandas as pd
import pytest
from flax import linen, nnx
from helpers import Level, files_of, hook, level_trainer, quiet, zeros

import fitkit as fk

X = np.eye(2, dtype=np.float32)


def adam_model():
    return fk.compile(Level(), loss="mse", optimizer="adam", lr=0.1)


def refuse(trainer):
    with pytest.raises(ValueError, match="Unknown monitor"):
        trainer.fit(1, callbacks=[fk.ReduceLROnPlateau(monitor="absent")])


def test_the_classes_and_columns_of_a_refused_fit_are_forgotten():
    model = fk.compile(nnx.Linear(2, 2, rngs=nnx.Rngs(0)), loss="cross_entropy")
    refuse(quiet(model, (pd.DataFrame(X, columns=["p", "q"]), ["a", "b"])))
    frame = pd.DataFrame(X, columns=["r", "s"])
    quiet(model, (frame, ["c", "d"])).fit(1)
    assert set(model.get_preds(frame).decoded) <= {"c", "d"}


@pytest.mark.parametrize(
    "call",
    [
        lambda model, data: quiet(model, data).fit(1),
        lambda model, data: quiet(model, data, data).evaluate(),
        lambda model, data: model.evaluate(data),
    ],
)
def test_a_linen_module_keeps_no_variables_from_a_refused_call(call):
    model = fk.compile(linen.Dense(2), loss="mse")
    with pytest.raises(fk.ShapeError):
        call(model, (np.ones((2, 3)), np.ones((2, 5))))
    model.predict(X)
    assert model.variables["params"]["kernel"].shape == (2, 2)


def test_a_refusal_between_fits_leaves_the_optimizer_the_history_and_the_stream_alone():
    def run(between):
        batches = ((np.zeros(1, np.float32), np.full(1, target, np.float32)) for target in range(99))
        trainer = quiet(adam_model(), fk.Stream(batches, steps_per_epoch=2))
        trainer.fit(1)
        between(trainer)
        trainer.fit(1)
        return trainer.state

    assert run(refuse) == run(lambda trainer: None)


def test_a_stream_that_was_mended_after_a_refusal_is_read_anew():
    batches = [(np.zeros(1), np.full(1, np.nan))]
    trainer = quiet(adam_model(), fk.Stream(batches))
    with pytest.raises(fk.DataError):
        trainer.fit(1)
    batches[0] = (np.zeros(1, np.float32), np.full(1, 3, np.float32))
    assert trainer.fit(1).history["loss"] == [9]


def test_the_last_fit_is_still_summarised_after_a_refusal():
    trainer = level_trainer()
    trainer.fit(2)
    refuse(trainer)
    assert "2 epochs" in trainer.evaluate_all({"test": zeros(4)}).summary()


def test_a_refused_fit_makes_no_directory(tmp_path):
    refuse(level_trainer(directory=tmp_path / "runs" / "first"))
    assert list(tmp_path.iterdir()) == []


def test_a_state_that_cannot_be_saved_is_refused_before_the_old_run_is_overwritten(tmp_path):
    level_trainer(directory=tmp_path).fit(1)
    before = files_of(tmp_path)
    with pytest.raises(TypeError, match="checkpoint cannot hold"):
        level_trainer(directory=tmp_path, if_exists="overwrite").fit(1, callbacks=[hook(get_state=object)])
    assert files_of(tmp_path) == before


def test_built_in_callbacks_let_an_evaluation_run_before_any_fit():
    callbacks = [
        fk.Rollback(every_steps=1),
        fk.EarlyStopping(),
        fk.ReduceLROnPlateau(),
        fk.RecalibrateBatchNorm(),
        fk.TimeLimit(1e-9),
        fk.Checkpoint(1),
    ]
    trainer = level_trainer(4, zeros(4), callbacks=callbacks)
    assert trainer.evaluate() == trainer.evaluate_all({"train": zeros(4)})["train"] == {"loss": 0}
