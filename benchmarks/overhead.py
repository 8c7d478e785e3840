"""What fitkit adds to a step of the tab workload, against a hand-written `lax.scan`, in one process.

A fit is timed whole, with its checks, shuffling and callbacks. The bar draws on a real pseudo-terminal.
"""

import contextlib
import os
import pty
import statistics
import subprocess
import sys
import tempfile
import termios
import threading
import time

import jax
import numpy as np
import optax
from flax import nnx

import fitkit as fk

ROWS, BATCH, EPOCHS, REPEATS = 64_000, 32, 20, 7
generator = np.random.default_rng(0)
X = generator.normal(size=(ROWS, 32)).astype(np.float32)
Y = (X @ generator.normal(size=(32, 10))).argmax(1).astype(np.int32)


def network():
    rngs = nnx.Rngs(0)
    first, second, head = (nnx.Linear(a, b, rngs=rngs) for a, b in ((32, 64), (64, 64), (64, 10)))
    return nnx.Sequential(first, nnx.relu, second, nnx.relu, head)


def hand_written():
    graph, params = nnx.split(network())
    optimizer = optax.adamw(1e-3, weight_decay=0.01, mask=lambda p: jax.tree.map(lambda a: a.ndim > 1, p))
    carry, data = (params, optimizer.init(params)), jax.device_put((X, Y))

    def objective(params, x, y):
        logits = nnx.merge(graph, params)(x)
        return optax.softmax_cross_entropy_with_integer_labels(logits, y).mean(), (logits.argmax(-1) == y).mean()

    def epoch(carry, x, y, batches):
        def step(carry, rows):
            scores, grads = jax.value_and_grad(objective, has_aux=True)(carry[0], x[rows], y[rows])
            updates, state = optimizer.update(grads, carry[1], carry[0])
            return (optax.apply_updates(carry[0], updates), state), scores

        return jax.lax.scan(step, carry, batches)

    compiled = jax.jit(epoch, donate_argnums=0)

    def train():
        nonlocal carry
        for _ in range(EPOCHS):
            carry, scores = compiled(carry, *data, generator.permutation(ROWS).reshape(-1, BATCH))
            jax.device_get(scores)

    return train


@contextlib.contextmanager
def terminal():
    screen, device = pty.openpty()
    termios.tcsetwinsize(device, (24, 120))

    def watch():
        with contextlib.suppress(OSError):
            while os.read(screen, 65536):
                pass

    reader = threading.Thread(target=watch)
    reader.start()
    with open(device, "w") as output, contextlib.redirect_stdout(output):
        yield
    reader.join()
    os.close(screen)


def trainer(copies=1, **options):
    data = np.tile(X, (copies, 1)), np.tile(Y, copies)
    return fk.Trainer(fk.compile(network(), loss="cross_entropy"), data, batch_size=BATCH, **options)


def seconds_to_stop(trainer, delay):
    asked = []
    timer = threading.Timer(delay, lambda: (asked.append(time.perf_counter()), trainer.stop()))
    timer.start()
    trainer.fit(10**6)
    return time.perf_counter() - asked[0]


def seconds_to_import():
    script = "import time, jax, flax.nnx, optax; t = time.time(); from fitkit import *; print(time.time() - t)"
    return float(subprocess.check_output([sys.executable, "-c", script]))


def main(directory):
    quiet, shown, logged, large = trainer(progress=False), trainer(), trainer(directory=directory), trainer(10)
    contenders = {
        "hand-written scan": hand_written(),
        "fitkit, bar off": lambda: quiet.fit(EPOCHS),
        "fitkit, bar on": lambda: shown.fit(EPOCHS),
        "fitkit, bar and directory": lambda: logged.fit(EPOCHS),
        "fitkit, ten times the rows": lambda: large.fit(EPOCHS // 10),
    }
    seconds = {name: [] for name in contenders}
    compiles = []
    with terminal():
        for _ in range(1 + REPEATS):
            for name, train in contenders.items():
                start = time.perf_counter()
                train()
                seconds[name].append(time.perf_counter() - start)
    jax.monitoring.register_event_duration_secs_listener(lambda event, *_, **__: compiles.append(event))
    quiet.fit(1, lr=3e-4)
    quiet.fit(1, lr=optax.cosine_decay_schedule(1e-3, 2000))
    quiet.fit_one_cycle(1, 3e-3)

    print(f"jax {jax.__version__}, {REPEATS} interleaved runs of {EPOCHS} epochs: median (lowest to highest)")
    for name, times in seconds.items():
        ratios = np.divide(times, seconds["hand-written scan"])[1:]
        step = statistics.median(times[1:]) / (EPOCHS * ROWS / BATCH) * 1e6
        print(f"{name:28}{step:6.1f} us a step  {np.median(ratios):.2f} ({ratios.min():.2f} to {ratios.max():.2f})")
    print("compiles in three more fits at other rates:", sum("backend_compile" in event for event in compiles))
    with terminal():
        slowest = max(seconds_to_stop(large, delay) for delay in np.linspace(0.2, 0.6, 7))
    print(f"slowest of 7 stops: {slowest:.2f} s")
    print(f"importing all of fitkit, median of 3: {statistics.median(seconds_to_import() for _ in range(3)):.2f} s")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory:
        main(directory)
