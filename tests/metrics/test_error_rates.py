"""The edit distance, and the character and word error rates."""

import numpy as np
import pytest
from helpers import Identity

import fitkit as fk
from fitkit.metrics.error_rates import edit_distance

ALPHABET = " _abct"


def encode(*texts):
    return np.array([[ALPHABET.index(char) for char in text] for text in texts])


def to_text(labels):
    return "".join(ALPHABET[label] for label in labels)


@pytest.mark.parametrize(
    ("first", "second", "distance"), [("kitten", "sitting", 3), ("", "abc", 3), ("abc", "", 3), ("flaw", "lawn", 2)]
)
def test_edit_distance_counts_the_fewest_edits(first, second, distance):
    assert edit_distance(first, second) == distance


def test_error_rates_leave_out_padding():
    pad = ALPHABET.index("_")
    metrics = [fk.metrics.CharErrorRate(to_text, pad=pad), fk.metrics.WordErrorRate(to_text=to_text, pad=pad)]
    model = fk.compile(Identity(), loss="cross_entropy", metrics=metrics)
    logits = np.eye(len(ALPHABET))[encode("a bat_", "cab___")]
    found = model.evaluate((logits, encode("a cat_", "ab____")), batch_size=4)
    assert found["cer"] == pytest.approx(2 / 7)
    assert found["wer"] == pytest.approx(2 / 3)
