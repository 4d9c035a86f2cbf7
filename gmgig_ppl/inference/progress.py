"""Progress reporting, and the loop that divides a long computation into chunks for it."""

import time
from collections.abc import Callable
from typing import Self, TypeAlias

from tqdm import tqdm

# Takes the number of steps completed since its last call.
ProgressCallback: TypeAlias = Callable[[int], object]

_DISPLAY_DELAY_SECONDS = 5
_CHUNK_SECONDS = 0.5
_INITIAL_CHUNK_SIZE = 5


def ignore_progress(step_count: int) -> None:
    """The `ProgressCallback` that does nothing."""


class Progress:
    """One progress bar for a whole fit, displayed only after `_DISPLAY_DELAY_SECONDS`."""

    def __init__(self, enabled: bool) -> None:
        self._bar = tqdm(
            disable=not enabled, delay=_DISPLAY_DELAY_SECONDS, leave=False, unit="step"
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception_info: object) -> None:
        self._bar.close()

    def start_stage(self, name: str, step_count: int | None = None) -> ProgressCallback:
        if not self._bar.disable:
            self._bar.set_description(name, refresh=False)
            self._bar.n = 0
            self._bar.last_print_n = 0
            self._bar.total = step_count
        return self._bar.update


def run_in_chunks(
    run_chunk: Callable[[int, int], object],
    step_count: int,
    report: ProgressCallback,
    *,
    min_chunk_size: int = 1,
    max_chunk_size: int = 1,
    should_stop: Callable[[], bool] = lambda: False,
) -> None:
    """Run up to `step_count` steps, in chunks that take about `_CHUNK_SECONDS` each.

    Control returns to Python between chunks, so that progress is reported and interrupts work.

    Args:
        run_chunk: Called with the index of the first step and the number of steps.
        step_count: The total number of steps.
        report: Called after each chunk.
        min_chunk_size: The least size of every chunk but the last.
        max_chunk_size: The largest size of a chunk.
        should_stop: Called before each chunk.
    """
    start = 0
    target_size: float = _INITIAL_CHUNK_SIZE
    while start < step_count and not should_stop():
        chunk_size = int(min(max(target_size, min_chunk_size), max_chunk_size, step_count - start))
        start_time = time.perf_counter()
        run_chunk(start, chunk_size)
        target_size = chunk_size * _CHUNK_SECONDS / max(time.perf_counter() - start_time, 1e-6)
        start += chunk_size
        report(chunk_size)
