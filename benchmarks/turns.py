"""Drawing sizes, and timing rivals in turns within one process."""

import math
import statistics
import time

SPIN_SECONDS = 0.04  # For which an engine's threads stay busy after a call.


def log_uniform(rng, low, high, multiple=1):
    return max(round(math.exp(rng.uniform(math.log(low), math.log(high))) / multiple), 1) * multiple


def median_time(run, seconds):
    """Of the calls that fit into `seconds`, or of one."""
    times = []
    deadline = time.perf_counter() + seconds
    while not times or time.perf_counter() < deadline:
        start = time.perf_counter()
        run()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def in_turns(runs, threads, turns=5, seconds=0.01):
    """For each, the least of several turns' medians, since a turn is shorter than the machine's slow spells."""
    best = [math.inf] * len(runs)
    for _ in range(turns):
        for n, run in enumerate(runs):
            best[n] = min(best[n], median_time(run, seconds))
            time.sleep(SPIN_SECONDS if threads > 1 else 0)
    return best


def figure(number):
    return f"{number:.3g}" if number < 100 else f"{number:,.0f}"


def summary(leads, floor):
    mean = statistics.geometric_mean(leads)
    under = sum(lead < floor for lead in leads)
    return f"geometric mean {mean:.2f}x, least {min(leads):.2f}x, {under} of {len(leads)} under {floor}x"
