"""The time of a fit with the dashboard open, relative to one with no display, in a pseudo-terminal of 160 by 50."""

import os
import pty
import statistics
import subprocess
import sys
import termios
import threading
import time

import fitkit as fk
from benchmarks.contenders.flax_models import build
from benchmarks.workloads import WORKLOADS

SECONDS_TO_START, SECONDS, REPEATS = 3, 3, 5


def seconds_per_step(workload, progress):
    class Timer(fk.Callback):
        """It leaves out the first seconds, in which the dashboard's process starts."""

        def on_fit_begin(self, run):
            self.began, self.marks = time.perf_counter(), []

        def on_steps(self, run, steps):
            if (now := time.perf_counter()) > self.began + SECONDS_TO_START:
                self.marks.append((now, run.step))
            if now > self.began + SECONDS_TO_START + SECONDS:
                run.stop()

    model, timer = fk.compile(build(workload.layers), loss="cross_entropy"), Timer()
    fk.Trainer(model, workload.train, batch_size=workload.batch, progress=progress).fit(10_000, callbacks=[timer])
    (began, first), (ended, last) = timer.marks[0], timer.marks[-1]
    return (ended - began) / (last - first)


def measure():
    for name in ("tab", "mlp", "cnn"):
        workload = WORKLOADS[name]()
        seconds_per_step(workload, False)
        ratios = [seconds_per_step(workload, "dashboard") / seconds_per_step(workload, False) for _ in range(REPEATS)]
        print(f"{name}: {statistics.median(ratios):.2f} ({min(ratios):.2f}-{max(ratios):.2f})", file=sys.stderr)


def main():
    ours, theirs = pty.openpty()
    termios.tcsetwinsize(theirs, (50, 160))
    threading.Thread(target=lambda: all(iter(lambda: os.read(ours, 1 << 16), b"")), daemon=True).start()
    command = [sys.executable, "-c", "from benchmarks.displays import measure; measure()"]
    done = subprocess.run(
        command, stdin=theirs, stdout=theirs, stderr=subprocess.PIPE, env={**os.environ, "TERM": "xterm"}
    )
    print(done.stderr.decode())
    return done.returncode


if __name__ == "__main__":
    sys.exit(main())
