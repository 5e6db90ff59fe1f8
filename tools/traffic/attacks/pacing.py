"""The packet timing of attack tools."""

from collections.abc import Iterator

from tools.traffic.builder import TrafficBuilder


def generate_paced_times(builder: TrafficBuilder, min_rate: float, max_rate: float, max_count: int) -> Iterator[float]:
    """Yield at most `max_count` times, at a rate per second between `min_rate` and `max_rate`.

    The rate is raised if fewer than `max_count / 20` times would fit the builder's duration.
    """
    rate = max(builder.sample_log_uniform(min_rate, max_rate), max_count / 20 / builder.duration_seconds)
    burst_size = builder.rng.choice((1, 1, 10))
    for time in builder.generate_times(burst_size / rate, max_count // burst_size, 0):
        yield from (time + step * 0.00005 for step in range(burst_size))
