"""Run each contender in its own process, interleaved and repeated, and print its costs as multiples of fitkit's."""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile

from benchmarks.workloads import WORKLOADS

CONTENDERS = {
    "fitkit": ("fitkit", ""),
    "fitkit-warm": ("fitkit", ""),  # With the programs that an earlier process left in FITKIT_CACHE_DIR.
    "keras": ("keras", ""),
    "keras-32": ("keras", "32"),
    "jax.jit": ("jax", "jit"),
    "scan": ("jax", "scan"),
    "pytorch": ("torch", ""),
    "lightning": ("lightning", ""),
    "nnx.jit": ("jax", "nnx"),
    "no-rewrite": ("fitkit", "no-rewrite"),
    "bfloat16": ("fitkit", "bfloat16"),
}
ONLY_BY_NAME = {"no-rewrite", "bfloat16"}
# Inside a loop their convolutions are 5 to 100 times slower, and one trial takes minutes.
LOOPED, CONVOLUTIONAL = {"keras-32", "scan"}, {"fcn", "cnn", "resnet", "depthwise"}
WARM = "fitkit-warm"


def trial(workload, contender, options, cache):
    framework, variant = CONTENDERS[contender]
    pythons = {"keras": options.keras_python, "torch": options.torch_python, "lightning": options.torch_python}
    command = [pythons.get(framework, sys.executable), "-m", "benchmarks.trial", workload, framework, variant]
    environment = {**os.environ, "KERAS_BACKEND": "jax", "FITKIT_CACHE_DIR": cache if contender == WARM else ""}
    environment.pop("JAX_COMPILATION_CACHE_DIR", None)
    done = subprocess.run(command, capture_output=True, text=True, env=environment)
    if done.returncode:
        sys.exit(f"{contender} failed on {workload}:\n{done.stderr}")
    return json.loads(done.stdout.splitlines()[-1])


def run_in_turn(workload, names, options):
    results = {name: [] for name in names}
    with tempfile.TemporaryDirectory() as cache:
        if WARM in results:
            trial(workload, WARM, options, cache)  # This one fills the cache, and does not count.
        for repeat in range(options.repeats):
            for name in list(results)[:: -1 if repeat % 2 else 1]:
                results[name].append(trial(workload, name, options, cache))
    return results


def cell(trials, ours, key, scale, unit):
    values = [trial[key] for trial in trials]
    if trials is ours:
        return f"{statistics.median(values) * scale:.3g} {unit}"
    ratios = [value / own[key] for value, own in zip(values, ours, strict=True)]
    return f"{statistics.median(ratios):.2f} ({min(ratios):.2f}-{max(ratios):.2f})"


def parse_options():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument(
        "--contenders", nargs="+", choices=CONTENDERS, default=[name for name in CONTENDERS if name not in ONLY_BY_NAME]
    )
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--quick", action="store_true", help="one repeat, against Keras and the JAX loops only")
    parser.add_argument("--keras-python", default=sys.executable)
    parser.add_argument("--torch-python", default=sys.executable)
    options = parser.parse_args()
    if options.quick:
        options.repeats, options.contenders = 1, ["keras", "jax.jit", "scan"]
    return options


def main():
    options, versions = parse_options(), {}
    print("Above 1, fitkit is ahead. Median of the repeats' ratios (lowest-highest).\n")
    print("| Workload | Contender | Time per step | First epoch | Peak memory | Final loss |\n" + "|---" * 6 + "|")
    for workload in options.workloads:
        names = [name for name in ("fitkit", *options.contenders) if not (name in LOOPED and workload in CONVOLUTIONAL)]
        results = run_in_turn(workload, names, options)
        for name, trials in results.items():
            versions |= trials[-1]["versions"]
            measures = (("step", 1e3, "ms"), ("first", 1, "s"), ("memory", 1e-6, "MB"))
            cells = " | ".join(cell(trials, results["fitkit"], *measure) for measure in measures)
            print(f"| {workload} | {name} | {cells} | {trials[-1]['loss']:.4f} |", flush=True)
    print(f"\n{os.cpu_count()} cores; " + ", ".join(f"{name} {version}" for name, version in versions.items()))


if __name__ == "__main__":
    main()
