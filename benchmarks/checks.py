"""The time that the warnings' checks take, as a share of the time to the first epoch's end, for each workload."""

import subprocess
import sys
import time
from dataclasses import replace

from benchmarks.trial import Clock
from benchmarks.workloads import WORKLOADS


def measure(name):
    from benchmarks.contenders.with_fitkit import train
    from fitkit.runtime import learner, preflight
    from fitkit.tracing import closures

    spent = []

    def timed(function):
        def call(*args, **kwargs):
            started = time.perf_counter()
            result = function(*args, **kwargs)
            spent.append(time.perf_counter() - started)
            return result

        return call

    for owner, functions in {
        preflight: ["inspect", "batch_graph", "with_squashings", "warn_of_argument_order", "CapturedState"],
        closures: ["_is_unchanged"],
        learner: ["warn_of_optimizer"],
    }.items():
        for function in functions:
            setattr(owner, function, timed(getattr(owner, function)))

    clock = Clock()
    train(replace(WORKLOADS[name](), epochs=1), clock, "")
    first_epoch = clock.ends[0]
    print(f"{name:12} {sum(spent) * 1e3:4.0f} ms of {first_epoch:5.2f} s  {sum(spent) / first_epoch:.1%}")


if __name__ == "__main__":
    if len(sys.argv) > 1:
        measure(sys.argv[1])
    else:
        for name in WORKLOADS:  # Each has a process of its own, in which nothing has been compiled.
            done = subprocess.run([sys.executable, "-m", "benchmarks.checks", name], capture_output=True, text=True)
            print(done.stderr if done.returncode else done.stdout.splitlines()[-1], flush=True)
