"""Several validation sets by name."""

import numpy as np
import pytest
from helpers import Level, hook, quiet, zeros

import fitkit as fk


def at(level):
    return np.zeros(2, np.float32), np.full(2, level, np.float32)


def distance(outputs, targets):
    return (outputs - targets) ** 2 * (targets != 0) + outputs * (targets == 0)


def trainer_of(sets=None, metrics=(), **options):
    """Each step lowers the weight by 1, and a set's loss is the square of the weight's distance from its targets."""
    model = fk.compile(Level(), loss=distance, optimizer="sgd", lr=1.0, metrics=metrics)
    return quiet(model, zeros(2), {"news": at(-2), "code": at(-6)} if sets is None else sets, batch_size=1, **options)


@pytest.mark.parametrize("length", [{"epochs": 3}, {"steps": 6}])
def test_each_set_has_its_keys_and_val_means_the_first(length):
    result = trainer_of().fit(**length)
    assert result.history["val_loss"] == result.history["news_loss"] == [0, 4, 16]
    assert result.history["code_loss"] == [16, 4, 0]
    assert (result.best_epoch, result.best_step) == (1, 2)


def test_any_set_can_be_monitored():
    assert trainer_of().fit_with_early_stopping(9, 1, monitor="code_loss").best_epoch == 3


def test_a_validation_within_an_epoch_has_all_sets(tmp_path):
    heard = []
    trainer = trainer_of(validate_every_steps=3, directory=tmp_path)
    trainer.fit(2, callbacks=[hook(on_validation=lambda run, scores: heard.append((run.step, scores["code_loss"])))])
    assert trainer.history.validations == {3: {"val_loss": 1, "news_loss": 1, "code_loss": 9}}
    assert heard == [(2, 16), (3, 9), (4, 4)]
    assert fk.History.load(tmp_path) == trainer.history


def test_evaluations_take_the_first_set_or_one_by_name():
    trainer = trainer_of()
    assert (trainer.evaluate()["loss"], trainer.evaluate("code")["loss"]) == (4, 36)
    assert (trainer.get_preds().losses[0], trainer.get_preds("code").losses[0]) == (4, 36)
    assert list(trainer.evaluate_all(trainer.valid_data)) == ["news", "code"]
    with pytest.raises(ValueError, match="'code'"):
        trainer.evaluate("cdoe")


def test_summaries_and_plots_show_each_set_once():
    trainer = trainer_of()
    assert [row.split for row in trainer.fit(2).summary().rows] == ["train", "news", "code"]
    history = fk.TrainerState.from_json(trainer.state.to_json()).history
    (panel,) = history.plot("code_loss")
    assert [text.get_text() for text in panel.get_legend().get_texts()] == ["train", "news", "code", "best epoch: 1"]


@pytest.mark.parametrize("names", [["val", "test"], ["valid"], ["test", "valid"]])
def test_the_usual_names_are_names_like_any_other(names):
    result = trainer_of({name: at(-4) for name in names}).fit(1)
    assert all(result.history[f"{name}_loss"] == [4] for name in ["val", *names])
    assert [row.split for row in result.summary().rows] == ["train", *names]


@pytest.mark.parametrize(
    ("names", "message"),
    [([], "by name"), ([1], "by name"), (["train"], "training split"), (["a", "val"], "first"), (["my"], "clashes")],
)
def test_names_that_clash_or_are_none_are_refused(names, message):
    def my_loss(outputs, targets):
        return outputs

    with pytest.raises(ValueError, match=message):
        trainer_of({name: at(1) for name in names}, metrics=[my_loss]).fit(1)


def test_a_dict_of_columns_is_told_what_a_dict_means():
    with pytest.raises(fk.DataError, match="whole sets by name"):
        trainer_of({"x": np.zeros(2), "y": np.zeros(2)})
