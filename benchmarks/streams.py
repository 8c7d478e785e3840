"""`tab` fed as a stream of ready NumPy batches, to fitkit and to Keras; and how far loading overlaps computing."""

import statistics
import subprocess
import sys
import time

from benchmarks.workloads import WORKLOADS


def step_time(framework, name="tab", seconds_per_read=0.0):
    """From the starts of the passes, the first of which compiles."""
    workload, starts = WORKLOADS[name](), []
    batches = workload.batches(workload.train)[:-1]

    def read():
        starts.append(time.perf_counter())
        for batch in batches:
            if seconds_per_read:
                time.sleep(seconds_per_read)
            yield batch

    if framework == "keras":
        from benchmarks.contenders.with_keras import build, compiled

        endless = (batch for _ in range(8) for batch in read())
        compiled(build(workload)).fit(endless, steps_per_epoch=len(batches), epochs=7, shuffle=False, verbose=0)
    elif framework == "fitkit":
        import fitkit as fk
        from benchmarks.contenders.flax_models import build

        fk.Trainer(fk.compile(build(workload.layers), loss="cross_entropy"), fk.Stream(read), progress=False).fit(7)
    else:
        for _ in range(7):
            list(read())
    return (starts[6] - starts[1]) / 5 / len(batches)


def trial(python, *arguments):
    code = (
        f"import os; os.environ['KERAS_BACKEND'] = 'jax'; from benchmarks.streams import *; print(step_time{arguments})"
    )
    return float(subprocess.check_output([python, "-c", code]).splitlines()[-1])


def main(keras_python):
    ratios = [trial(keras_python, "keras", "tab") / trial(sys.executable, "fitkit", "tab") for _ in range(3)]
    print(f"Keras over fitkit: {statistics.median(ratios):.1f} ({min(ratios):.1f}-{max(ratios):.1f})")
    parts = [
        trial(sys.executable, *how) for how in (("fitkit", "mlp"), ("nothing", "mlp", 1e-3), ("fitkit", "mlp", 1e-3))
    ]
    print(f"mlp with a slow loader takes {parts[2] / (parts[0] + parts[1]):.2f} of loading plus computing")


if __name__ == "__main__":
    main(*sys.argv[1:])
