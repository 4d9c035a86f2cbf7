"""Measure the peak memory of a call. Resident memory is read from /proc, which requires Linux."""

import re
import tracemalloc
from pathlib import Path
from typing import NamedTuple

_STATUS_PATH = Path("/proc/self/status")
_CLEAR_REFS_PATH = Path("/proc/self/clear_refs")
_RESET_PEAK_COMMAND = "5"


class PeakMemory(NamedTuple):
    """The peak increase in memory during a call. Each field misses what the other one counts.

    Attributes:
        resident_bytes: The resident set size. It includes XLA buffers, but excludes pages that
            were allocated and never written.
        traced_bytes: Python and NumPy allocations, written or not. It excludes XLA buffers.
    """

    resident_bytes: int
    traced_bytes: int


def is_measurement_supported():
    """Return True if this platform can reset a process's peak resident set size."""
    return _CLEAR_REFS_PATH.exists()


def _read_status_bytes(field):
    return 1024 * int(re.search(rf"{field}:\s*(\d+) kB", _STATUS_PATH.read_text())[1])


def measure_peak_memory(function):
    """Return the result of `function()` and its `PeakMemory`.

    Call this in a new process. An allocator that reuses the pages of earlier work does not increase
    the resident set size.
    """
    _CLEAR_REFS_PATH.write_text(_RESET_PEAK_COMMAND)
    initial_bytes = _read_status_bytes("VmRSS")
    tracemalloc.start()
    try:
        result = function()
        traced_bytes = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    return result, PeakMemory(_read_status_bytes("VmHWM") - initial_bytes, traced_bytes)
