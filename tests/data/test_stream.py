"""Training from streams, sources and memory maps."""

import itertools
import threading
import time
import traceback

import grain
import numpy as np
import pytest
from helpers import Identity, Net, blobs, hook, output_of, quiet, same_bits, weights_of

import fitkit as fk

X, Y = blobs(44)
BATCHES = [(X[start : start + 8], Y[start : start + 8]) for start in range(0, 44, 8)]
BUFFER = np.empty((8, 4), np.float32)


def trainer_of(train, valid=None, **options):
    return quiet(fk.compile(Net(0.2), loss="cross_entropy", metrics=["auroc"]), train, valid, batch_size=8, **options)


def reusing_its_arrays():
    for x, y in BATCHES:
        buffer = BUFFER[: len(x)]
        buffer[:] = x
        yield buffer, y


@pytest.fixture(autouse=True)
def no_thread_is_left():
    yield
    assert "fitkit-prefetch" not in [thread.name for thread in threading.enumerate()]


STREAMS = {
    "list": BATCHES,
    "generator": reusing_its_arrays,
    "defaults": lambda count=6: BATCHES[:count],
    "dicts": lambda epoch: ({"x": x, "y": y} for x, y in BATCHES),
    "grain": grain.MapDataset.source(list(zip(X, Y, strict=True))).batch(8).to_iter_dataset(),
}


@pytest.fixture(scope="module")
def trained_on_arrays():
    trainer = trainer_of((X, Y), (X, Y), shuffle=False)
    trainer.fit(3)
    return trainer


@pytest.fixture(scope="module", params=STREAMS)
def trained_on_a_stream(request):
    stream = fk.Stream(STREAMS[request.param])
    trainer = trainer_of(stream, stream, progress=True)
    trainer.fit(3)
    return trainer


def test_a_stream_gives_the_history_of_arrays(trained_on_a_stream, trained_on_arrays):
    for key, expected in trained_on_arrays.history.items():
        assert trained_on_a_stream.history[key] == pytest.approx(expected, 1e-5)


def test_predictions_keep_the_rows_of_a_stream(trained_on_a_stream):
    predictions = trained_on_a_stream.get_preds(with_x=True)
    assert predictions.x.tolist() == X.tolist()
    assert predictions.targets.tolist() == Y.tolist()


def test_a_stream_gives_the_outputs_of_arrays(trained_on_a_stream, trained_on_arrays):
    outputs = trained_on_a_stream.model.predict(trained_on_a_stream.valid_data)
    np.testing.assert_allclose(outputs, trained_on_arrays.model.predict(X), atol=1e-5)


LABELS = np.array(["a", "b", "c"])[Y]


def trained_on_a_split_of(data):
    train, valid = data.split(0.25, stratify=True)
    trainer = trainer_of(train, valid)
    trainer.fit(2)
    return trainer


@pytest.fixture(scope="module")
def trained_in_memory():
    return trained_on_a_split_of(fk.Dataset(X, LABELS))


@pytest.fixture
def memory_mapped(tmp_path):
    np.save(tmp_path / "x.npy", X)
    return fk.Dataset(np.load(tmp_path / "x.npy", "r"), LABELS)


def assert_same_results(trainer, reference):
    assert trainer.history == reference.history
    assert str(trainer.get_preds().to_pandas()) == str(reference.get_preds().to_pandas())


def test_a_memory_map_trains_bit_for_bit_as_arrays_do(memory_mapped, trained_in_memory):
    trainer = trained_on_a_split_of(memory_mapped)
    assert_same_results(trainer, trained_in_memory)
    assert not isinstance(trainer.train_data.x, np.ndarray)


def test_a_source_trains_bit_for_bit_as_arrays_do(trained_in_memory):
    source = fk.Dataset.from_source(list(zip(X, LABELS, strict=True)))
    assert_same_results(trained_on_a_split_of(source), trained_in_memory)


class Counting:
    """An endless iterator that can save and restore its position."""

    def __init__(self):
        self.number = 0

    def __iter__(self):
        return self

    def __next__(self):
        self.number += 1
        return BATCHES[self.number * self.number % 5]

    def get_state(self):
        return {"number": self.number}

    def set_state(self, state):
        self.number = state["number"]


def shuffled(epoch):
    return [BATCHES[index] for index in np.random.default_rng(epoch).permutation(6)]


@pytest.mark.parametrize("stop_at", [6, 8])
@pytest.mark.parametrize(
    "make",
    [
        lambda: fk.Stream(shuffled),
        lambda: fk.Stream(Counting(), steps_per_epoch=3),
        lambda: fk.Stream(BATCHES[:5], steps_per_epoch=3),
        pytest.param(
            lambda: fk.Stream(grain.MapDataset.source(BATCHES[:5]).shuffle(0).repeat(), steps_per_epoch=3),
            marks=pytest.mark.slow,
        ),
        lambda: fk.Dataset.from_source(list(zip(X, Y, strict=True))),
    ],
    ids=["by epoch", "stateful", "going on", "grain", "source"],
)
def test_a_resumed_fit_is_identical_bit_for_bit(make, stop_at, tmp_path):
    unbroken = trainer_of(make(), make())
    options = {"directory": tmp_path, "if_exists": "resume"}
    unbroken.fit(4)
    trainer_of(make(), make(), **options).fit(4, callbacks=[hook(stop_at, on_interval=lambda run: run.stop())])
    resumed = trainer_of(make(), make(), **options)
    resumed.fit(4)
    assert resumed.history == unbroken.history
    assert same_bits(weights_of(resumed.model.module), weights_of(unbroken.model.module))


def test_a_stream_that_cannot_be_replayed_warns(tmp_path):
    def fit(seed, *callbacks):
        trainer_of(fk.Stream(shuffled(seed)), directory=tmp_path, if_exists="resume").fit(2, callbacks=callbacks)

    fit(1, hook(8, on_interval=lambda run: run.stop()))
    with pytest.warns(fk.FitWarning, match="not to the same bits"):
        fit(2)


def test_steps_per_epoch_goes_on_where_the_last_epoch_ended():
    batches = [(np.full(2, float(number)), np.zeros(2)) for number in range(5)]
    trainer = quiet(fk.compile(Identity(), loss="mae"), fk.Stream(batches, steps_per_epoch=2))
    trainer.fit(2)
    trainer.fit_one_cycle(2)
    assert trainer.history.steps["loss"].tolist() == [0, 1, 2, 3, 4, 0, 1, 2]


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        ((X[:8] * np.nan, Y[:8]), "batch 4 .*NaN"),
        ((X[:8], Y[:8] + 1), "batch 4 .*label 3"),
        ((X[:8, :3], Y[:8]), "first"),
    ],
)
def test_every_batch_is_checked_as_it_arrives(bad, message):
    trainer = trainer_of(fk.Stream([*BATCHES[:3], bad, *BATCHES]))
    with pytest.raises(fk.DataError, match=message):
        trainer.fit(1)
    assert trainer.state.step == 3


def test_a_loaders_exception_arrives_with_its_traceback():
    def broken_loader():
        yield from BATCHES[:2]
        raise KeyError("my file")

    with pytest.raises(KeyError, match="my file") as caught:
        trainer_of(fk.Stream(broken_loader)).fit(1)
    assert "broken_loader" in "".join(traceback.format_tb(caught.tb))


def test_a_plain_iterator_needs_steps_per_epoch():
    with pytest.raises(ValueError, match="only once"):
        fk.Stream(iter(BATCHES))


def test_one_cycle_needs_the_length_of_the_stream():
    with pytest.raises(ValueError, match="steps_per_epoch"):
        trainer_of(fk.Stream(shuffled)).fit_one_cycle(1)


def test_a_stream_shorter_than_steps_per_epoch_is_refused():
    with pytest.raises(ValueError, match="ended after 6"):
        trainer_of(fk.Stream(BATCHES, steps_per_epoch=9)).fit(1)


def test_a_function_that_returns_a_spent_iterator_is_refused():
    iterator = iter(BATCHES)
    with pytest.raises(ValueError, match="ended after 0 batches of epoch 2"):
        trainer_of(fk.Stream(lambda: iterator)).fit(2)


def test_a_plain_iterator_is_refused_for_validation():
    with pytest.raises(ValueError, match="other batches"):
        trainer_of((X, Y), fk.Stream(iter(BATCHES), steps_per_epoch=2))


def test_an_empty_stream_is_refused():
    with pytest.raises(ValueError, match="no batch"):
        trainer_of(fk.Stream([])).fit(1)


def test_text_labels_in_a_stream_need_classes():
    with pytest.raises(ValueError, match="classes="):
        trainer_of(fk.Stream([(X, Y.astype(str))])).fit(1)


def test_changing_shapes_train_with_one_warning():
    stream = fk.Stream([(np.ones((2, length)), np.zeros((2, length))) for length in range(1, 11)])
    with pytest.warns(fk.FitWarning, match="8 shapes") as caught:
        assert quiet(fk.compile(Identity(), loss="mse"), stream).fit(2).history["loss"] == [1, 1]
    assert len(caught) == 1


def test_a_busy_loop_lets_the_reader_run_a_bounded_way_ahead():
    read = []

    def endless():
        for number in itertools.count():
            read.append(number)
            yield BATCHES[0]

    def wait_for_the_reader(run):
        deadline = time.monotonic() + 30
        while len(read) < 100 and time.monotonic() < deadline:
            time.sleep(0.01)
        run.stop()

    trainer_of(fk.Stream(endless)).fit(1, callbacks=[hook(2, on_interval=wait_for_the_reader)])
    assert 100 <= len(read) < 3000


@pytest.mark.slow
def test_data_from_other_libraries_trains_as_arrays_do(tmp_path):
    script = """
        import multiprocessing, os, sys
        os.environ.update(HF_HUB_OFFLINE="1", HF_HOME=sys.argv[1])
        import datasets, torch
        from helpers import *
        x, y = blobs(44)
        def losses(data):
            model = fk.compile(Net(), loss="cross_entropy")
            return quiet(model, data, batch_size=8, shuffle=False).fit(2).history.steps["loss"]
        tensors = torch.tensor(x, requires_grad=True), torch.tensor(y)
        rows = torch.utils.data.TensorDataset(tensors[0].detach(), tensors[1])
        loaders = [torch.utils.data.DataLoader(rows, batch_size=8, num_workers=n) for n in (0, 2)]
        table = datasets.Dataset.from_dict({"x": x, "y": y}).with_format("numpy")
        streams = map(fk.Stream, [*loaders, lambda: table.iter(8)])
        for data in (tensors, *streams, *map(fk.Dataset.from_source, (rows, table))):
            np.testing.assert_allclose(losses(data), losses((x, y)), rtol=1e-5)
        print("workers left:", len(multiprocessing.active_children()))
    """
    assert "workers left: 0" in output_of(script, tmp_path)


@pytest.mark.slow
def test_a_file_several_times_larger_than_the_memory_cap(tmp_path):
    script = """
        import resource, sys, psutil
        from helpers import *
        def fit(x, y):
            model = fk.compile(nnx.Linear(4096, 2, rngs=nnx.Rngs(0)), loss="cross_entropy")
            return quiet(model, *fk.Dataset(x, y).split(0.1), batch_size=64).fit(1).history["val_accuracy"][0]
        fit(np.zeros((700, 4096), np.float32), np.zeros(700, int))
        cap = psutil.Process().memory_info().data + 400_000_000
        y = np.arange(3 * cap // (4 * 4096)) % 2
        x = np.lib.format.open_memmap(sys.argv[1], "w+", np.float32, (len(y), 4096))
        x[::16, 0] = x[1::16, 1] = 1  # The rest of the file is a hole, and costs no disk.
        y[np.arange(len(y)) % 16 > 1] = 0
        del x
        resource.setrlimit(resource.RLIMIT_DATA, (cap, cap))
        print("accuracy", fit(np.load(sys.argv[1], "r"), y), "file", os.path.getsize(sys.argv[1]), "cap", cap)
    """
    output = output_of(script, tmp_path / "x.npy")
    (tmp_path / "x.npy").unlink()
    assert float(output.split("accuracy")[1].split()[0]) > 0.99
