"""The same Keras models in Keras's own `fit` and in fitkit: `python -m benchmarks.keras_models [--repeats 3]`."""

import argparse
import os
import statistics
import time
import warnings

os.environ["KERAS_BACKEND"] = "jax"

import jax
import keras
import numpy as np

import fitkit as fk
from benchmarks.contenders.with_keras import build, compiled
from benchmarks.workloads import WORKLOADS

EPOCHS = 2


def with_fitkit(workload):
    warnings.filterwarnings("ignore", "The BatchNorm", fk.FitWarning)  # Its statistics are never used here.
    model = fk.compile(build(workload), loss="cross_entropy")
    trainer = fk.Trainer(model, workload.train, batch_size=workload.batch, shuffle=False, progress=False)
    return lambda: trainer.fit(EPOCHS).history["loss"][-1]


def with_keras(workload):
    model = compiled(build(workload))
    options = {"batch_size": workload.batch, "epochs": EPOCHS, "shuffle": False, "verbose": 0}
    return lambda: model.fit(*workload.train, **options).history["loss"][-1]


def compare(name, repeats):
    """Time whole fits in turn. The first of each compiles, and gives the loss that shows that both learn alike."""
    workload = WORKLOADS[name]()
    fits = [with_fitkit(workload), with_keras(workload)]
    losses = [fit() for fit in fits]
    seconds = [[], []]
    for _ in range(repeats):
        for fit, times in zip(fits, seconds, strict=True):
            start = time.perf_counter()
            fit()
            times.append(time.perf_counter() - start)

    steps = EPOCHS * len(workload.batches(workload.train))
    ours, theirs = (statistics.median(times) / steps * 1e3 for times in seconds)
    ratios = np.divide(seconds[1], seconds[0])
    print(
        f"{name:10} fitkit {ours:.1f} ms a step, Keras {theirs:.1f} ms: {np.median(ratios):.2f} times as long "
        f"({ratios.min():.2f} to {ratios.max():.2f}). Losses {losses[0]:.4f} and {losses[1]:.4f}.",
        flush=True,
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=["cnn", "depthwise"])
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    print(f"jax {jax.__version__}, Keras {keras.__version__}, the median of {arguments.repeats} interleaved fits.")
    for name in arguments.workloads:
        compare(name, arguments.repeats)


if __name__ == "__main__":
    main()
