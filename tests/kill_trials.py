"""Kill a run at random moments, saves included, and compare each resumed run with an unbroken one.

`make kill-trials` runs 50. Each trial is a real process, killed with SIGKILL and started again until it finishes.
"""

import argparse
import contextlib
import multiprocessing
import os
import random
import signal
import tempfile
import time
from pathlib import Path

from helpers import Net, blobs, logs_of, quiet, weights_of

import fitkit as fk


def train(directory, cache, pipe):
    import jax

    jax.config.update("jax_compilation_cache_dir", cache)
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    model = fk.compile(Net(dropout=0.3, width=64), loss="cross_entropy", metrics=["accuracy", "f1"])
    trainer = quiet(model, blobs(4003), blobs(300, 1), batch_size=8, directory=directory, if_exists="resume")

    class Ready(fk.Callback):
        def on_fit_begin(self, run):
            pipe.send("begun")

    result = trainer.fit_one_cycle(30, 0.03, callbacks=[fk.EarlyStopping(4), fk.Checkpoint(every_steps=700), Ready()])
    weights = [array.tobytes() for array in weights_of(model.module)]
    pipe.send((weights, trainer.state.to_json(), result.stop_reason, result.best_epoch, logs_of(directory)))


def launch(directory, cache, kill_after=None):
    """Return the outcome, or None after a kill, and the seconds since the fit began."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["fitkit.api"])
    ours, theirs = context.Pipe(duplex=False)
    process = context.Process(target=train, args=(str(directory), str(cache), theirs))
    process.start()
    theirs.close()
    ours.recv()
    began = time.perf_counter()
    outcome = ours.recv() if ours.poll(kill_after) else None
    if outcome is None:
        with contextlib.suppress(ProcessLookupError):
            os.kill(process.pid, signal.SIGKILL)
    seconds = time.perf_counter() - began
    process.join()
    return outcome, seconds


def run_trials(count, seed=0):
    generator, equal, in_saves, steps = random.Random(seed), 0, 0, []
    with tempfile.TemporaryDirectory() as name:
        root = Path(name)
        launch(root / "warm-up", root / "cache")
        unbroken, seconds = launch(root / "unbroken", root / "cache")
        assert unbroken[2].startswith("early stopping")
        attempt = 0
        while len(steps) < count:
            directory, attempt = root / str(attempt), attempt + 1
            if launch(directory, root / "cache", generator.uniform(0, seconds))[0] is None:
                in_saves += any(directory.glob("checkpoints/.fitkit-*"))
                has_log = (directory / "events.jsonl").exists()
                steps.append(len(fk.History.load(directory).steps["loss"]) if has_log else 0)
                equal += launch(directory, root / "cache")[0] == unbroken
    moments = f"killed at steps {min(steps)} to {max(steps)}, {in_saves} of them in mid-save"
    print(f"{equal} of {count} equal to the unbroken run; {moments}")
    return equal


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("count", type=int, nargs="?", default=50)
    count = parser.parse_args().count
    raise SystemExit(run_trials(count) != count)
