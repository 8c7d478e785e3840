import numpy as np
import pandas as pd
import pytest

import fitkit as fk
from fitkit.data.batching import Batching
from fitkit.data.ragged.buckets import Buckets
from fitkit.data.ragged.padding import RowLengths

ROWS = [[1, 2, 3], [4], [5, 6], [7, 8, 9, 10]]
LENGTHS = np.random.default_rng(0).lognormal(3, 0.8, 3001).astype(int) + 1


def buckets_of(*lengths, drop_last=False):
    table = RowLengths.by_name({f"x[{number}]": own for number, own in enumerate(lengths)})
    return Buckets(table, Batching.of(len(lengths[0]), 32, drop_last=drop_last), groups_rows=True)


@pytest.mark.parametrize(
    "convert",
    [
        list,
        lambda rows: [np.array(row) for row in rows],
        lambda rows: np.array(rows, object),
        pd.Series,
        lambda rows: pd.DataFrame({"tokens": rows}),
    ],
)
def test_sequences_are_taken_in_any_container(convert):
    assert fk.Dataset(convert(ROWS), [0, 1, 0, 1]).x.tolist() == ROWS


def test_indexing_and_splitting_keep_each_row_with_its_target():
    data = fk.Dataset({"tokens": ROWS}, [[-token for token in row] for row in ROWS])
    for part in (data[::-2], data[[2, 2, 0]], *data.split(0.5)):
        assert part.x["tokens"].tolist() == [ROWS[number] for number in part.index]
        assert part.y.values.tolist() == (-part.x["tokens"].values).tolist()


def test_one_long_row_does_not_widen_the_others():
    assert fk.Dataset([[1]] * 1000 + [[1] * 1000]).x.values.size == 2000


@pytest.mark.parametrize(
    ("x", "message"),
    [
        ([[1], []], "nothing in row 1"),
        ([[1, 2], None], "None at row 1"),
        ([["a"], ["b", "c"]], "text in row 0"),
        ([[1.0], [2.0, 3.0, np.nan]], "NaN at row 1, position 2"),
        ([np.zeros((3, 5)), np.zeros((3, 7))], r"row 1 is \(3, 7\).*positions first"),
    ],
)
def test_a_faulty_sequence_is_refused_by_its_row(x, message):
    with pytest.raises(fk.DataError, match=message):
        fk.Dataset(x, [0, 1, 2][: len(x)])


def test_an_epoch_has_every_row_once_in_the_usual_number_of_steps():
    for epoch in (1, 2):
        steps = list(buckets_of(LENGTHS).epoch(0, epoch))
        assert len(steps) == 94
        assert sorted(np.concatenate([step.indices for step in steps])) == list(range(3001))


def test_few_shapes_hold_the_rows_with_little_padding():
    steps = [step for epoch in range(5) for step in buckets_of(LENGTHS).epoch(0, epoch)]
    assert len({(len(step.indices), step.widths) for step in steps}) <= 7
    assert sum(len(step.indices) * step.widths[0] for step in steps) < 1.6 * 5 * LENGTHS.sum()


@pytest.mark.parametrize("drop_last", [False, True])
def test_each_row_fits_its_batch_on_every_axis(drop_last):
    other = LENGTHS[::-1]
    for indices, (width, other_width) in buckets_of(LENGTHS, other, drop_last=drop_last).epoch(3, 2):
        assert LENGTHS[indices].max() <= width <= LENGTHS.max()
        assert other[indices].max() <= other_width


def test_rows_meet_other_rows_in_each_epoch():
    first, second = ({frozenset(step.indices) for step in buckets_of(LENGTHS).epoch(0, epoch)} for epoch in (1, 2))
    assert len(first & second) < 3
