"""Timing that treats every contender alike on a machine whose speed wanders."""

import statistics
import time
from collections.abc import Callable, Mapping


def race(
    calls: Mapping[str, Callable[[], object]], rounds: int = 9, turn_seconds: float = 0.03
) -> dict[str, float]:
    """The median seconds of one call of each contender.

    Contenders take turns, so a slow spell hits them all. A turn starts with an untimed call that
    refills the caches, and lasts `turn_seconds` or one timed call, whichever is longer.
    """
    medians: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(rounds):
        for name, call in calls.items():
            _wait_for_idle_threads()
            medians[name].append(_turn(call, turn_seconds))
    return {name: statistics.median(turns) for name, turns in medians.items()}


def _turn(call: Callable[[], object], seconds: float) -> float:
    call()
    clock = time.perf_counter
    deadline = clock() + seconds
    times = []
    while True:
        start = clock()
        call()
        end = clock()
        times.append(end - start)
        if end >= deadline:
            return statistics.median(times)


def _wait_for_idle_threads(nap: float = 0.005, limit: float = 0.3) -> None:
    """Thread pools spin after their last job, which would take a core from the next contender."""
    for _ in range(round(limit / nap)):
        before = time.process_time()
        time.sleep(nap)
        if time.process_time() - before < nap / 10:
            return
