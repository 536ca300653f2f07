"""Wall-clock timing for the benchmark scripts."""

from time import perf_counter


def time_call(function):
    """Return the seconds that one call of `function` takes."""
    start = perf_counter()
    function()
    return perf_counter() - start
