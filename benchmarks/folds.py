"""Five folds of a small model, side by side and one after another. Run it with `make bench-folds`.

"warm" is a cross-validation whose programs have been compiled, and "cold" is the first one of a new process.
"""

import argparse
import statistics
import subprocess
import sys
import time

import numpy as np
from flax import nnx

import fitkit as fk

ROWS = 5000
INPUTS = 20
WIDTH = 64
CLASSES = 3


def make_data() -> fk.Dataset:
    generator = np.random.default_rng(0)
    x = generator.normal(size=(ROWS, INPUTS)).astype(np.float32)
    return fk.Dataset(x, np.sin(x @ generator.normal(size=(INPUTS, CLASSES)) / 3).argmax(1))


def timed(data: fk.Dataset, epochs: int, workers: int | None) -> tuple[float, np.ndarray]:
    """Return the seconds that a cross-validation takes, and its out-of-fold outputs."""

    def train(train: fk.Dataset, valid: fk.Dataset, fold: int) -> fk.Trainer:
        rngs = nnx.Rngs(fold)
        hidden = [nnx.Linear(INPUTS, WIDTH, rngs=rngs), nnx.relu, nnx.Linear(WIDTH, WIDTH, rngs=rngs), nnx.relu]
        net = nnx.Sequential(*hidden, nnx.Linear(WIDTH, CLASSES, rngs=rngs))
        trainer = fk.Trainer(fk.compile(net, loss="cross_entropy"), train, valid, progress=False)
        trainer.fit_one_cycle(epochs, 1e-2)
        return trainer

    began_at = time.perf_counter()
    folds = fk.cross_validate(train, data, stratify=True, workers=workers)
    return time.perf_counter() - began_at, folds.predictions.outputs


def cold_seconds(epochs: int, workers: int | None) -> float:
    command = [sys.executable, "-m", "benchmarks.folds", f"--epochs={epochs}", f"--once={workers or 0}"]
    return float(subprocess.run(command, capture_output=True, text=True, check=True).stdout)


def report(name: str, pairs: list[tuple[float, float]]) -> None:
    serial, together = map(statistics.median, zip(*pairs, strict=True))
    print(f"{name}: {serial:.2f} s one after another, {together:.2f} s side by side, ratio {together / serial:.2f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=100)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--once", type=int, metavar="WORKERS", help="print the seconds of one run; 0 is the default")
    options = parser.parse_args()
    data = make_data()
    if options.once is not None:
        print(timed(data, options.epochs, options.once or None)[0])
        return

    timed(data, 1, workers=1)
    pairs = []
    for _ in range(options.repeats):
        serial, serial_outputs = timed(data, options.epochs, workers=1)
        together, outputs = timed(data, options.epochs, workers=None)
        assert np.array_equal(outputs, serial_outputs), "The two ways gave different outputs."
        pairs.append((serial, together))
    report("warm", pairs)
    report("cold", [(cold_seconds(options.epochs, 1), cold_seconds(options.epochs, None)) for _ in pairs])


if __name__ == "__main__":
    main()
