"""Warnings about classes that were found in the labels."""

import numpy as np
import pytest
from helpers import Identity, quiet

import fitkit as fk

LABELS = np.repeat(["fraud", "ok"], [17, 183])
ALWAYS_LAST = np.tile([0.0, 1.0], (200, 1))


def compiled(metric="recall", loss="cross_entropy", **options):
    return fk.compile(Identity(), loss=loss, optimizer="sgd", metrics=[metric], **options)


def test_an_accidental_positive_class_is_told_once():
    trainer = quiet(compiled(), (ALWAYS_LAST, LABELS), (ALWAYS_LAST, LABELS), batch_size=200)
    with pytest.warns(fk.FitWarning, match=r"'recall' takes 'ok' as the positive.*classes=\['ok', 'fraud'\]") as told:
        trainer.fit(1)
        trainer.fit(1)
    assert len(told) == 1


def test_the_advice_gives_the_recall_of_the_rare_class():
    assert compiled().evaluate(fk.Dataset(ALWAYS_LAST[:, ::-1], LABELS, classes=["ok", "fraud"]))["recall"] == 0


def test_a_source_is_told_too():
    with pytest.warns(fk.FitWarning, match="positive class"):
        compiled().evaluate(fk.Dataset.from_source(list(zip(ALWAYS_LAST, LABELS, strict=True))))


def test_a_weight_for_the_positives_is_told_too():
    with pytest.warns(fk.FitWarning, match="pos_weight takes 'ok'"):
        compiled("accuracy", fk.losses.BinaryCrossEntropy(pos_weight=10)).evaluate((ALWAYS_LAST[:, 1], LABELS))


@pytest.mark.parametrize(
    ("names", "counts"), [(["no", "yes"], [17, 183]), (["False", "True"], [100, 100]), (["stay", "whale"], [183, 17])]
)
def test_an_obvious_positive_class_gives_no_warning(names, counts):
    compiled().evaluate((ALWAYS_LAST, np.repeat(names, counts)))


@pytest.mark.parametrize("metric", ["accuracy", "recall_macro", "auroc"])
def test_a_score_that_treats_the_classes_alike_gives_no_warning(metric):
    compiled(metric).evaluate((ALWAYS_LAST, LABELS))


def test_the_sorted_order_may_be_chosen_or_allowed():
    model = compiled()
    quiet(model, fk.Dataset(ALWAYS_LAST, LABELS, classes=["fraud", "ok"]), batch_size=200).fit(1)
    assert model.evaluate((ALWAYS_LAST, LABELS))["recall"] == 1
    assert compiled(allow="positive_class").evaluate((ALWAYS_LAST, LABELS))["recall"] == 1


def test_later_scores_of_predictions_are_told():
    predictions = compiled("accuracy").get_preds((ALWAYS_LAST, LABELS))
    for score in (lambda: predictions.score("f1"), predictions.best_threshold):
        with pytest.warns(fk.FitWarning, match="takes 'ok' as the positive"):
            score()
    assert predictions.with_classes(["fraud", "ok"]).score("recall") == 1


@pytest.mark.parametrize(
    ("stray", "message"),
    [
        (" good ", "only in spaces or case"),
        ("Good", "only in spaces or case"),
        ("good.", "punctuation"),
        ("nan", "missing"),
    ],
)
def test_a_stray_label_is_told(stray, message):
    with pytest.warns(fk.FitWarning, match=f"3 classes, but.*{stray!r}.*{message}"):
        compiled("accuracy").evaluate((np.eye(3), ["good", "bad", stray]))


def test_a_stray_label_explains_too_few_outputs():
    with pytest.raises(fk.DataError, match="differ only in spaces or case"):
        compiled("accuracy").evaluate((ALWAYS_LAST[:3], ["good", "bad", " good "]))


def test_too_many_outputs_are_refused_with_both_fixes():
    with pytest.raises(fk.DataError, match=r"Give the model 2 outputs.*classes="):
        compiled("accuracy").evaluate((np.eye(3), ["good", "bad", "good"]))


def test_letters_and_given_classes_may_differ_in_case_alone():
    compiled("accuracy").evaluate((np.eye(3), ["a", "A", " "]))
    compiled("accuracy").evaluate(fk.Dataset(np.eye(3), ["AA", "Aa", "aa"], classes=["AA", "Aa", "aa"]))
