"""`model.fit` and `model.evaluate(x, y)`."""

import copy
import json
import pickle
import re

import numpy as np
import pandas as pd
import pytest
from flax import nnx
from helpers import Identity, Level, Net, blobs, mean_output, quiet, same_bits, weights_of, zeros

import fitkit as fk

# Under `Identity` these are the logits. The first three rows are right, and the last is wrong.
LOGITS = np.array([[2.0, 0.0], [1.0, 0.0], [0.5, 0.0], [1.0, 0.0]], np.float32)
LABELS = np.array([0, 0, 0, 1])
LOSSES = np.logaddexp(*LOGITS.T) - LOGITS[np.arange(4), LABELS]


def classifier(loss="cross_entropy"):
    return fk.compile(Identity(), loss=loss, optimizer="sgd")


def test_two_calls_give_the_bits_of_one_fit_of_a_trainer():
    x, y = blobs(16)
    model, twin = (fk.compile(Net(dropout=0.5), loss="cross_entropy") for _ in range(2))
    model.fit(x, y, batch_size=8, callbacks=None, verbose=0)
    second = model.fit(fk.Dataset(x, y), epochs=2, batch_size=8, verbose=0)
    whole = quiet(twin, (x, y), batch_size=8).fit(3)
    assert same_bits(weights_of(model.module), weights_of(twin.module))
    assert second.history["loss"] == whole.history["loss"][1:]


@pytest.fixture(scope="module")
def mean_of_x():
    """Its loss is the mean of the inputs, which shows the rows that were scored."""
    return fk.compile(Identity(), loss=mean_output, optimizer="sgd", allow="data_scale")


def test_validation_split_takes_the_last_rows_with_their_weights_and_rounds_as_keras_does(mean_of_x):
    x = np.arange(7.0)
    history = mean_of_x.fit(x, x, validation_split=0.2, sample_weight=[1, 1, 1, 1, 1, 3, 1], verbose=0).history
    assert (history["loss"], history["val_loss"]) == ([2.0], [5.25])


def test_validation_data_may_have_weights_and_overrides_the_split(mean_of_x):
    x = np.arange(5.0)
    valid = [x[:2], x[:2], [1, 3]]
    history = mean_of_x.fit(x, x, sample_weight=[1] * 5, validation_data=valid, validation_split=0.5, verbose=0).history
    assert (history["loss"], history["val_loss"]) == ([2.0], [0.75])


def test_a_split_of_sorted_rows_is_told():
    with pytest.raises(fk.FitWarning, match="validation_split takes the last rows, and the validation set has only"):
        classifier().fit(np.zeros((20, 2)), np.repeat([0, 1], 10), validation_split=0.2)


@pytest.mark.parametrize(
    ("y", "class_weight"),
    [
        (LABELS, {1: 3}),
        (LABELS, "balanced"),
        (np.eye(2)[LABELS], "balanced"),
        (np.array(["no", "yes"])[LABELS], {"yes": 3}),
        (np.array(["no", "yes"])[LABELS], {1: 3}),
    ],
)
def test_class_weight_changes_the_training_loss_and_no_other_score(y, class_weight):
    history = classifier().fit(LOGITS, y, class_weight=class_weight, validation_data=(LOGITS, y), verbose=0).history
    assert history["loss"] == pytest.approx([np.average(LOSSES, weights=[1, 1, 1, 3])])
    assert history["val_loss"] == pytest.approx([LOSSES.mean()])
    assert history["accuracy"] == [0.75]


def test_class_weight_serves_one_logit_and_a_stream_and_only_its_own_fit():
    model = classifier("binary_cross_entropy")
    stream = fk.Stream([(-LOGITS[:, 0], LABELS)])
    weighted = model.fit(stream, class_weight={1: 3}, verbose=0).history["loss"]
    assert weighted == pytest.approx([np.average(LOSSES, weights=[1, 1, 1, 3])])
    assert model.fit(stream, verbose=0).history["loss"] == pytest.approx([LOSSES.mean()])


MISTAKES = {
    "but the classes are 0, 1": lambda model: model.fit(LOGITS, LABELS, class_weight={"yes": 2}),
    'must be "balanced" or a dict': lambda model: model.fit(LOGITS, LABELS, class_weight="auto"),
    "a Stream cannot tell": lambda model: model.fit(fk.Stream([(LOGITS, LABELS)]), class_weight="balanced"),
    "is a regression loss": lambda _: classifier("mse").fit(LOGITS, LOGITS, class_weight={1: 2}),
    "pos_weight=": lambda _: classifier("binary_crossentropy").fit(LOGITS, LOGITS > 0, class_weight={1: 2}),
    "brings its own targets": lambda model: model.fit(fk.Dataset(LOGITS, LABELS), LABELS),
    "Pass a second one": lambda model: model.fit(fk.Stream([(LOGITS, LABELS)]), validation_split=0.5),
    "leaves 0 of 4 rows": lambda model: model.fit(LOGITS, LABELS, validation_split=0.9),
    "validation_data has 1 entries": lambda model: model.fit(LOGITS, LABELS, validation_data=[LOGITS]),
    "use fk.Stream": lambda model: model.fit(iter([(LOGITS, LABELS)])),
    "must be 0, 1, 2": lambda model: model.fit(LOGITS, LABELS, verbose=3),
    "CompiledModel.fit has no argument 'initial_epoch'. Each fit": lambda model: model.fit(LOGITS, initial_epoch=2),
    "it prints nothing": lambda model: model.predict(LOGITS, verbose=0),
    "model.summary(x)": lambda model: model.summary(),
    "model.get_preds(x).preds": lambda model: model.predict_proba,
    "model.load(path)": lambda model: model.load_weights,
    "object has no attribute 'other'": lambda model: model.other,
    'which="best"': lambda _: fk.callbacks.ModelCheckpoint,
    "result.history.epochs": lambda _: fk.FitResult(fk.History()).epoch,
    "to_csv": lambda _: fk.callbacks.CSVLogger,
}


@pytest.mark.parametrize("advice", MISTAKES)
def test_a_mistake_is_told_what_to_write(advice):
    with pytest.raises((TypeError, ValueError, AttributeError), match=re.escape(advice)):
        MISTAKES[advice](classifier())


def test_evaluate_takes_its_data_in_each_form_and_does_not_unpack_to_names():
    model = classifier()
    scores = model.evaluate(LOGITS, LABELS)
    assert scores == model.evaluate(x=LOGITS, y=LABELS) == model.evaluate(data=(LOGITS, LABELS))
    assert list(scores) == ["loss", "accuracy"]
    assert scores[1] == scores["accuracy"] == 0.75
    with pytest.raises(TypeError, match=re.escape(".values()")):
        _, _ = scores
    with pytest.raises(TypeError, match="Choose one"):
        float(scores)


def test_a_loss_alone_is_also_a_number(level):
    scores = level.evaluate(*zeros(4))
    assert f"{scores:.2f}" == f"{scores['loss']:.2f}"


@pytest.fixture(scope="module")
def level():
    return fk.compile(Level(), loss=mean_output, optimizer="sgd", lr=1.0)


@pytest.mark.parametrize(("verbose", "lines"), [(0, 0), (1, 2), (2, 2), ("auto", 2)])
def test_verbose_chooses_the_display(level, verbose, lines, capsys):
    level.fit(*zeros(4), epochs=2, verbose=verbose)
    assert len(re.findall(r"epoch +\d+/", capsys.readouterr().out)) == lines


def test_early_stopping_takes_the_arguments_of_keras(level):
    stopping = fk.callbacks.EarlyStopping(monitor="loss", mode="max", patience=2, restore_best_weights=False)
    plateau = fk.callbacks.ReduceLROnPlateau(monitor="loss", mode="auto", patience=1)
    before = float(level.module.weight[...])
    level.fit(*zeros(4), epochs=9, callbacks=[stopping, plateau], verbose=0)
    assert float(level.module.weight[...]) == before - 3


def test_the_history_of_a_result_makes_a_frame_and_json_and_stays_a_history(level):
    history = level.fit(*zeros(4), epochs=2, verbose=0).history
    columns = {"loss": history["loss"], "lr": [1.0, 1.0]}
    assert pd.DataFrame(history).to_dict("list") == json.loads(json.dumps(history)) == columns
    assert type(pickle.loads(pickle.dumps(history))) is fk.History
    assert copy.deepcopy(history) == history
    with pytest.raises(TypeError, match="read-only"):
        history["loss"] = []
    with pytest.raises(TypeError, match="to_pandas"):
        pd.DataFrame(fk.History())


@pytest.mark.slow
def test_a_raw_frame_is_prepared_split_and_balanced():
    frame = pd.DataFrame({"size": np.arange(40.0) % 7, "colour": ["red", "blue"] * 20, "sold": list("nnny") * 10})
    table = fk.Table(frame[:32], target="sold")

    def compiled(loss):
        return fk.compile(nnx.Linear(table.width, 2, rngs=nnx.Rngs(0)), loss=loss, prepare=table)

    result = compiled("cross_entropy").fit(frame, validation_split=0.2, class_weight="balanced", verbose=0)
    by_hand = quiet(compiled(fk.losses.CrossEntropy(class_weight=[1, 3])), frame[:32]).fit(1)
    assert result.history["loss"] == pytest.approx(by_hand.history["loss"])
    model = compiled("cross_entropy")
    inputs = frame.drop(columns="sold")
    model.fit(inputs, frame["sold"], sample_weight=np.ones(40), validation_data=frame, verbose=0)
    assert model.evaluate(inputs, frame["sold"]) == model.evaluate(frame)
