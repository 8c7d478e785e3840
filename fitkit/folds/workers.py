"""Running the folds side by side, each on one device, and stopping them together."""

import functools
import signal
import threading
from collections import deque
from collections.abc import Callable
from contextlib import nullcontext

import jax

from fitkit.base.cores import usable_cores
from fitkit.callbacks.supervisor import Stopped
from fitkit.loop.signals import SignalGuard
from fitkit.parallel.arrays import Device, default_device
from fitkit.tracing.thread_settings import with_current_settings

_SECONDS_PER_WAIT = 0.05


def worker_devices(workers: int | None, folds: int) -> list[Device | None]:
    """Return the device of each worker. None leaves the choice to the fold's trainer.

    A fold has one device however many workers there are, since several devices would round its sums differently.
    """
    if jax.process_count() > 1:
        if workers not in (None, 1):
            raise ValueError(
                f"workers is {workers}, but the {jax.process_count()} processes of this program train each fold "
                "together, one fold after another. Leave workers out."
            )
        return [None]
    if not jax.sharding.get_mesh().empty:
        return [None] * min(workers or 1, folds)
    devices = jax.local_devices()
    if len(devices) > 1 and not jax.config.values["jax_default_device"]:
        return [devices[worker % len(devices)] for worker in range(min(workers or len(devices), folds))]
    if workers is None:
        runs_compiled_on_cpu = default_device().platform == "cpu" and not jax.config.values["jax_disable_jit"]
        workers = threads_for(folds, usable_cores()) if runs_compiled_on_cpu else 1
    return [None] * min(workers, folds)


def threads_for(folds: int, cores: int) -> int:
    """Return the fewest threads that leave no core idle while the last folds run.

    There are at least two for each core, since a small model's thread waits for the interpreter half of the time.

    >>> threads_for(5, cores=2), threads_for(10, cores=2), threads_for(5, cores=16)
    (5, 4, 5)
    """
    counts = range(2 * cores, folds)
    return next((count for count in counts if folds % count == 0 or folds % count >= cores), folds)


def run_folds(run: Callable[[int], None], folds: int, devices: list[Device | None], stopping: threading.Event) -> None:
    """Call `run` with the number of each fold. After an error or a signal, wait for the others to stop, and raise it.

    Args:
        run: Does all of one fold's work. It raises `Stopped` soon after `stopping` is set.
        folds: The number of folds.
        devices: What `worker_devices` returned. A single worker is the calling thread itself.
        stopping: Is set to call the folds off.
    """
    waiting = deque(range(folds))
    lock = threading.Lock()
    errors: list[BaseException] = []

    def next_fold() -> int | None:
        with lock:
            return waiting.popleft() if waiting and not stopping.is_set() else None

    def work(device: Device | None) -> None:
        while (fold := next_fold()) is not None:
            try:
                with nullcontext() if device is None else jax.default_device(device):
                    run(fold)
            except Stopped:
                return
            except BaseException as error:
                with lock:
                    if not errors:  # Several folds may raise one object.
                        error.add_note(f"Raised in fold {fold} of the folds 0 to {folds - 1}.")
                    errors.append(error)
                stopping.set()

    if len(devices) == 1:
        work(devices[0])
    else:
        _in_threads([functools.partial(work, device) for device in devices], stopping)
    if errors:
        raise errors[0]


def _in_threads(jobs: list[Callable[[], None]], stopping: threading.Event) -> None:
    """Run each job in a thread, under the caller's settings. A signal takes effect once all have stopped."""
    threads = [threading.Thread(target=with_current_settings(job), name="fitkit-fold") for job in jobs]
    guard = SignalGuard()
    with guard.holding([signal.SIGINT, signal.SIGTERM]):
        try:
            for thread in threads:
                thread.start()
            for thread in threads:
                while thread.is_alive():
                    thread.join(_SECONDS_PER_WAIT)
                    if guard.held_signal:
                        guard.deliver(guard.held_signal)
        except BaseException:
            stopping.set()
            for thread in filter(threading.Thread.is_alive, threads):
                thread.join()  # A second Ctrl-C ends the wait.
            raise
