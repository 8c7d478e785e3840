"""The time from a process's start to 0.90 test accuracy on Fashion-MNIST. Run it with `make bench-accuracy`.

Each framework trains the cnn workload's model from the same weights, on the same batches, with the same schedule. It
scores the 10,000 test images after each epoch. The clock includes Python's start, the imports and reading the data.
"""

import argparse
import itertools
import os
import subprocess
import sys
import time

import numpy as np

from benchmarks.datasets import fashion_mnist
from benchmarks.workloads import cnn

TARGET = 0.9
EPOCHS = 3
BATCH = 128
STEPS = EPOCHS * -(-60_000 // BATCH)
PEAK_LR = 1e-2


def learning_rate(step, minimum=min):
    """It rises for a fifth of the steps, and then falls to 0."""
    return PEAK_LR * minimum((step + 1) / (0.2 * STEPS), (STEPS - step) / (0.8 * STEPS))


def whole_data():
    workload = cnn()
    workload.train, workload.valid = (
        (np.divide(images[..., None], 255, dtype=np.float32), labels)
        for images, labels in map(fashion_mnist, ("train", "t10k"))
    )
    return workload


def report(accuracy):
    print(f"accuracy {accuracy:.4f}", flush=True)


def with_fitkit(workload):
    import fitkit as fk
    from benchmarks.contenders.flax_models import build

    class Reporter(fk.Callback):
        def on_epoch_end(self, run, scores):
            report(scores["val_accuracy"])

    model = fk.compile(build(workload.layers), loss="cross_entropy")
    trainer = fk.Trainer(model, workload.train, workload.valid, batch_size=BATCH, shuffle=False, progress=False)
    trainer.fit(EPOCHS, lr=learning_rate, callbacks=[Reporter()])


def with_keras(workload):
    import keras

    from benchmarks.contenders.with_keras import build, compiled

    class Schedule(keras.optimizers.schedules.LearningRateSchedule):
        def __call__(self, step):
            return learning_rate(keras.ops.cast(step, "float32"), keras.ops.minimum)

    model = compiled(build(workload))
    model.optimizer.learning_rate = Schedule()
    reporter = keras.callbacks.LambdaCallback(on_epoch_end=lambda _, logs: report(logs["val_accuracy"]))
    options = {"batch_size": BATCH, "epochs": EPOCHS, "shuffle": False, "verbose": 0}
    model.fit(*workload.train, validation_data=workload.valid, callbacks=[reporter], **options)


def with_pytorch(workload):
    import torch

    from benchmarks.contenders.with_torch import build, objective, optimizer_for

    net, batches, test = build(workload)
    optimizer = optimizer_for(net)
    steps = itertools.count()
    for _ in range(EPOCHS):
        for batch, step in zip(batches, steps, strict=False):
            for group in optimizer.param_groups:
                group["lr"] = learning_rate(step)
            optimizer.zero_grad()
            objective(net, *batch)[0].backward()
            optimizer.step()
        with torch.no_grad():
            report(sum(objective(net, *batch)[1].item() for batch in test) / len(workload.valid[1]))


TRAINERS = {"fitkit": with_fitkit, "keras": with_keras, "pytorch": with_pytorch}


def measure(name, python):
    """Train in a new process, and return a line with the time at which it first reported the target."""
    command = [python, "-m", "benchmarks.time_to_accuracy", "--train", name]
    began = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=os.environ | {"KERAS_BACKEND": "jax"}) as run:
        epochs = [(float(line.split()[1]), time.perf_counter() - began) for line in run.stdout]
    for accuracy, seconds in epochs:
        if accuracy >= TARGET:
            return f"{name}: {accuracy:.4f} after {seconds:.1f} s"
    return f"{name} did not reach {TARGET}: its accuracies and times were {epochs}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--contenders", nargs="+", choices=TRAINERS, default=list(TRAINERS))
    parser.add_argument("--keras-python", default=sys.executable)
    parser.add_argument("--torch-python", default=sys.executable)
    parser.add_argument("--train", choices=TRAINERS, help="train with one framework, in this process")
    options = parser.parse_args()
    if options.train:
        TRAINERS[options.train](whole_data())
        return
    pythons = {"keras": options.keras_python, "pytorch": options.torch_python}
    for name in options.contenders:
        print(measure(name, pythons.get(name, sys.executable)), flush=True)


if __name__ == "__main__":
    main()
