"""Loaders are read as their own libraries read them. `Identity` under "mae" reports each batch's number as its loss."""

import itertools
from collections.abc import Sequence

import numpy as np
import pytest
from helpers import Identity, hook, output_of, quiet

import fitkit as fk


def batch(number):
    return np.full(2, float(number)), np.zeros(2)


def trainer_of(train, valid=None, **options):
    return quiet(fk.compile(Identity(), loss="mae"), train, valid, **options)


def numbers_seen(loader, epochs=2, **options):
    return trainer_of(fk.Stream(loader, **options)).fit(epochs).history.steps["loss"].tolist()


class Wrapping:
    def __len__(self):
        return 2

    def __getitem__(self, index):
        return batch(index % 2)


class WrappingSequence(Wrapping, Sequence):
    pass


class Endless(Wrapping):
    def __iter__(self):
        return map(batch, itertools.count())


class PyDataset:
    """It has the members of Keras's class, and no length of its own."""

    num_batches = 3

    def __init__(self):
        self.calls = []
        self.offset = 0

    def __getitem__(self, index):
        return batch(self.offset + index)

    def __iter__(self):
        return (self[index] for index in range(self.num_batches))

    def on_epoch_begin(self):
        self.calls.append("begin")

    def on_epoch_end(self):
        self.calls.append("end")
        self.offset += 10


class Reshuffling:
    """Like a sampler, it reads its epoch when a pass starts."""

    epoch = 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        return iter([batch(10 * self.epoch + index) for index in range(3)])


@pytest.mark.parametrize("loader", [Wrapping(), WrappingSequence(), lambda: Wrapping()])
def test_a_pass_ends_at_the_length(loader):
    assert numbers_seen(loader) == [0, 1, 0, 1]


def test_steps_per_epoch_may_go_beyond_the_length_of_a_loader_that_wraps():
    assert numbers_seen(Wrapping(), steps_per_epoch=3) == [0, 1, 0, 1, 0, 1]


def test_an_index_error_before_the_length_is_told():
    class Short(Wrapping):
        def __getitem__(self, index):
            return [batch(7)][index]

    with pytest.warns(fk.FitWarning, match="length is 2, but its batch 1 raised IndexError"):
        assert numbers_seen(Short(), epochs=1) == [7]


def test_a_loader_that_goes_far_beyond_its_length_is_told():
    with pytest.raises(fk.FitWarning, match="steps_per_epoch=2"):
        numbers_seen(Endless())


def test_epoch_hooks_surround_each_epoch_of_training_and_validation():
    train, valid = PyDataset(), PyDataset()
    trainer = trainer_of(fk.Stream(train), fk.Stream(valid))
    trainer.fit_one_cycle(2)
    trainer.fit(1)
    assert trainer.history.steps["loss"].tolist() == [0, 1, 2, 10, 11, 12, 20, 21, 22]
    assert trainer.history["val_loss"] == [1, 11, 21]
    assert train.calls == valid.calls == ["begin", "end"] * 3


def test_epoch_hooks_surround_a_prediction():
    loader = PyDataset()
    fk.compile(Identity(), loss="mae").predict(fk.Stream(loader))
    assert loader.calls == ["begin", "end"]


def test_set_epoch_is_called_with_numbers_from_0_in_every_run():
    loader = Reshuffling()
    assert numbers_seen(loader) == numbers_seen(loader) == [0, 1, 2, 10, 11, 12]


def test_set_epoch_is_left_to_a_user_who_calls_it():
    loader = Reshuffling()
    loader.set_epoch(5)
    assert numbers_seen(loader) == [50, 51, 52] * 2


@pytest.mark.parametrize("stop_at", [pytest.param(6, marks=pytest.mark.slow), 8])
@pytest.mark.parametrize("steps", [None, 2])
@pytest.mark.parametrize("make", [PyDataset, Reshuffling])
def test_a_resumed_fit_gets_the_batches_of_an_unbroken_one(make, steps, stop_at, tmp_path):
    def fit(*callbacks):
        trainer = trainer_of(fk.Stream(make(), steps_per_epoch=steps), directory=tmp_path, if_exists="resume")
        return trainer.fit(5, callbacks=callbacks).history.steps["loss"].tolist()

    fit(hook(stop_at, on_interval=lambda run: run.stop()))
    assert fit() == numbers_seen(make(), 5, steps_per_epoch=steps)


def test_a_path_is_refused():
    with pytest.raises(fk.DataError, match="opens no files"):
        fk.Stream("folder")


@pytest.mark.slow
def test_samplers_and_iterable_data_sets_shuffle_as_their_manuals_say(tmp_path):
    script = """
        import os, sys
        os.environ.update(HF_HUB_OFFLINE="1", HF_HOME=sys.argv[1])
        import datasets, torch
        from helpers import *
        rows = [{"x": float(number), "y": 0.0} for number in range(8)]
        sampler = torch.utils.data.DistributedSampler(rows, num_replicas=1, rank=0)
        def table():
            return datasets.Dataset.from_list(rows).to_iterable_dataset().shuffle(seed=0, buffer_size=8)
        batched, plain = table().batch(1), table()
        for shuffler, loader in [
            (sampler, torch.utils.data.DataLoader(rows, sampler=sampler)),
            (batched, batched),
            (plain, torch.utils.data.DataLoader(plain)),
        ]:
            seen = quiet(fk.compile(Identity(), loss="mae"), fk.Stream(loader)).fit(2).history.steps["loss"].tolist()
            expected = []
            for epoch in range(2):
                shuffler.set_epoch(epoch)
                expected += [float(batch["x"][0]) for batch in loader]
            assert seen == expected and seen[:8] != seen[8:], (seen, expected)
    """
    output_of(script, tmp_path)
