"""What a call with another library's arguments is told."""

import re

import pytest
from helpers import Level, level_trainer, zeros

import fitkit as fk

X, Y = zeros(4)
MISTAKES = {
    "Trainer has no argument 'validation_split'. Split the data first": lambda trainer: fk.Trainer(
        trainer.model, (X, Y), validation_split=0.2
    ),
    "Write trainer.fit(epochs)": lambda trainer: fk.Trainer(trainer.model, (X, Y), max_epochs=3),
    "nearest first: 'shuffle'": lambda trainer: fk.Trainer(trainer.model, (X, Y), shufle=False),
    "Trainer.fit has no argument 'verbose'": lambda trainer: trainer.fit(1, batch_size=2, verbose=0),
    "The data goes to the trainer": lambda trainer: trainer.fit(X, Y, epochs=3),
    "max_lr in fit_one_cycle": lambda trainer: trainer.fit_one_cycle(1, lr_max=0.1),
    "head_epochs=": lambda trainer: trainer.fine_tune(1, "head", freeze_epochs=1),
    "the pair (x, y)": lambda trainer: trainer.evaluate(X, Y),
    "jax.disable_jit()": lambda _: fk.compile(Level(), loss="mse", run_eagerly=True),
    "Write fk.compile(module, loss=...)": lambda _: fk.compile(Level(), loss_func="mse"),
    "Write restore_best": lambda trainer: trainer.fit_with_early_stopping(1, restore_best_weights=True),
}


@pytest.mark.parametrize("advice", MISTAKES)
def test_a_foreign_argument_is_told_what_to_write(advice):
    with pytest.raises(TypeError, match=re.escape(advice)):
        MISTAKES[advice](level_trainer())


def test_data_in_place_of_a_number_is_named_by_its_shape():
    with pytest.raises(ValueError, match=re.escape("epochs is an array of shape (4,), but")):
        level_trainer().fit(X)
