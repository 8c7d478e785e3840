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


def trainer_of(train, valid=None, **options):
    return quiet(fk.compile(Net(0.2), loss="cross_entropy", metrics=["auroc"]), train, valid, batch_size=8, **options)


def reusing_its_arrays():
    for x, y in BATCHES:
        buffer = BUFFER[: len(x)]
        buffer[:] = x
        yield buffer, y


BUFFER = np.empty((8, 4), np.float32)


@pytest.fixture(autouse=True)
def no_thread_is_left():
    yield
    assert "fitkit-prefetch" not in [thread.name for thread in threading.enumerate()]


@pytest.mark.parametrize(
    "batches",
    [
        BATCHES,
        reusing_its_arrays,
        lambda count=6: BATCHES[:count],
        lambda epoch: ({"x": x, "y": y} for x, y in BATCHES),
        grain.MapDataset.source(list(zip(X, Y, strict=True))).batch(8).to_iter_dataset(),
    ],
    ids=["list", "generator", "defaults", "dicts", "grain"],
)
def test_a_stream_trains_and_scores_as_the_arrays_do(batches):
    stream, arrays = fk.Stream(batches), trainer_of((X, Y), (X, Y), shuffle=False)
    streamed = trainer_of(stream, stream, progress=True)
    expected, found = arrays.fit(3).history, streamed.fit(3).history
    for key in expected:
        assert found[key] == pytest.approx(expected[key], 1e-5)
    predictions = streamed.get_preds(with_x=True)
    assert (predictions.x.tolist(), predictions.targets.tolist()) == (X.tolist(), Y.tolist())
    np.testing.assert_allclose(streamed.model.predict(stream), arrays.model.predict(X), atol=1e-5)


def test_memory_maps_and_sources_give_the_bits_of_arrays(tmp_path):
    np.save(tmp_path / "x.npy", X)
    labels = np.array(["a", "b", "c"])[Y]
    kinds = fk.Dataset(X, labels), fk.Dataset(np.load(tmp_path / "x.npy", "r"), labels)
    kinds += (fk.Dataset.from_source(list(zip(X, labels, strict=True))),)
    trainers = [trainer_of(*data.split(0.25, stratify=True)) for data in kinds]
    histories = [trainer.fit(2).history for trainer in trainers]
    assert histories[0] == histories[1] == histories[2]
    assert len({str(trainer.get_preds().to_pandas()) for trainer in trainers}) == 1
    assert not isinstance(trainers[1].train_data.x, np.ndarray)


class Counting:
    """Endless, and able to jump."""

    def __init__(self):
        self.number, self.reads = 0, 0

    def __iter__(self):
        return self

    def __next__(self):
        self.number, self.reads = self.number + 1, self.reads + 1
        return BATCHES[self.number * self.number % 5]

    def get_state(self):
        return {"number": self.number}

    def set_state(self, state):
        self.number = state["number"]


def shuffled(epoch):
    return [BATCHES[place] for place in np.random.default_rng(epoch).permutation(6)]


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
def test_a_resume_has_the_same_bits(make, stop_at, tmp_path):
    unbroken, options = trainer_of(make(), make()), {"directory": tmp_path, "if_exists": "resume"}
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


def test_steps_per_epoch_goes_on_through_epochs_and_fits():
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


def test_what_cannot_work_is_refused():
    once = iter(BATCHES)
    for action, message in [
        (lambda: fk.Stream(iter(BATCHES)), "only once"),
        (lambda: trainer_of(fk.Stream(shuffled)).fit_one_cycle(1), "steps_per_epoch"),
        (lambda: trainer_of(fk.Stream(BATCHES, steps_per_epoch=9)).fit(1), "ended after 6"),
        (lambda: trainer_of(fk.Stream(lambda: once)).fit(2), "ended after 0 batches of epoch 2"),
        (lambda: trainer_of((X, Y), fk.Stream(once, steps_per_epoch=2)), "other batches"),
        (lambda: trainer_of(fk.Stream([])).fit(1), "no batch"),
        (lambda: trainer_of(fk.Stream([(X, Y.astype(str))])).fit(1), "classes="),
    ]:
        with pytest.raises(ValueError, match=message):
            action()


def test_changing_shapes_work_and_warn_once():
    stream = fk.Stream([(np.ones((2, length)), np.zeros((2, length))) for length in range(1, 11)])
    with pytest.warns(fk.FitWarning, match="8 shapes") as caught:
        assert quiet(fk.compile(Identity(), loss="mse"), stream).fit(2).history["loss"] == [1, 1]
    assert len(caught) == 1


def test_reading_goes_on_while_the_loop_is_busy_and_a_stop_ends_it():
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
def test_a_torch_loader_and_a_hugging_face_dataset(tmp_path):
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
