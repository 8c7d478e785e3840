"""The time and memory that `fk.Table` takes to learn and prepare a large frame: `python -m benchmarks.tables`."""

import argparse
import threading
import time

import numpy as np
import pandas as pd
import psutil

import fitkit as fk
from fitkit.base.warner import Warner


def large_frame(rows):
    """50 columns: 30 of floats (10 with gaps), 6 of integers, 2 of booleans, 2 of dates, 9 of text, and the target."""
    generator = np.random.default_rng(0)
    columns = {f"float{number}": generator.lognormal(size=rows) for number in range(30)}
    for number in range(10):
        columns[f"float{number}"][generator.random(rows) < 0.1] = np.nan
    columns |= {f"integer{number}": generator.poisson(5, rows) for number in range(6)}
    columns |= {f"flag{number}": generator.random(rows) < 0.3 for number in range(2)}
    for number in range(2):
        columns[f"date{number}"] = generator.integers(15 * 10**8, 17 * 10**8, rows).astype("datetime64[s]")
    for number, count in enumerate([3, 5, 8, 12, 20, 50, 200, 1000, 5000]):
        names = np.array([f"kind {kind}" for kind in range(count)], object)
        columns[f"text{number}"] = names[generator.integers(count, size=rows)]
    return pd.DataFrame(columns | {"target": generator.normal(size=rows)})


def measured(work):
    """Return what `work` returns, its seconds, its seconds of CPU, and how far it raised the resident memory."""
    process, done = psutil.Process(), threading.Event()
    sizes = [process.memory_info().rss]

    def watch():
        while not done.wait(0.005):
            sizes.append(process.memory_info().rss)

    watcher = threading.Thread(target=watch)
    watcher.start()
    start, cpu_start = time.perf_counter(), time.process_time()
    result = work()
    seconds, cpu_seconds = time.perf_counter() - start, time.process_time() - cpu_start
    done.set()
    watcher.join()
    return result, seconds, cpu_seconds, max(sizes) - sizes[0]


def speed(rows, libraries):
    import polars as pl
    import pyarrow as pa

    frame = large_frame(rows)
    size = frame.memory_usage(deep=True).sum()
    converters = {"pandas": lambda frame: frame, "polars": pl.from_pandas, "arrow": pa.Table.from_pandas}
    print(f"{rows:,} rows by {frame.shape[1]} columns, {size / 1e6:.0f} MB in pandas")
    for library in libraries:
        native = converters[library](frame)

        def prepare(native=native):
            table = fk.Table(native, target="target")
            return table._prepare(native, "train", Warner()).x.shape[1]

        width, seconds, cpu_seconds, peak = measured(prepare)
        print(
            f"{library:7} learned and prepared in {seconds:.1f} s ({cpu_seconds:.1f} s of CPU), width {width}, "
            f"peak {peak / 1e6:.0f} MB more, {peak / size:.1f} times the frame"
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--libraries", nargs="+", default=["pandas", "polars", "arrow"])
    arguments = parser.parse_args()
    speed(arguments.rows, arguments.libraries)


if __name__ == "__main__":
    main()
