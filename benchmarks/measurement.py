"""Time and memory measurement. The memory functions read /proc, which requires Linux."""

import multiprocessing
import re
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np

_RESET_PEAK_COMMAND = "5"


def time_call(function):
    """Return the wall-clock seconds of `function()`."""
    start_time = time.perf_counter()
    function()
    return time.perf_counter() - start_time


def time_warm_call(function, repeat_count=5):
    """Return the median seconds of `repeat_count` calls, after one call that is not timed."""
    function()
    return np.median([time_call(function) for _ in range(repeat_count)])


def time_interleaved(*functions, repeat_count=7):
    """Return each function's warm median seconds. Interleaving cancels drift in machine load."""
    times = [[time_call(function) for function in functions] for _ in range(repeat_count + 1)]
    return np.median(times[1:], 0)


def _read_status_gigabytes(field):
    status = Path("/proc/self/status").read_text()
    return int(re.search(rf"{field}:\s*(\d+)", status)[1]) / 2**20


def get_resident_gigabytes():
    """Return this process's current resident set size."""
    return _read_status_gigabytes("VmRSS")


def get_peak_gigabytes():
    """Return this process's peak resident set size."""
    return _read_status_gigabytes("VmHWM")


def measure_extra_gigabytes(function):
    """Return the peak increase in resident set size during `function()`. Resets the peak."""
    Path("/proc/self/clear_refs").write_text(_RESET_PEAK_COMMAND)
    initial_gigabytes = get_resident_gigabytes()
    function()
    return get_peak_gigabytes() - initial_gigabytes


def run_in_subprocess(function, *args):
    """Return `function(*args)`, computed in a new Python process."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *args).result()
