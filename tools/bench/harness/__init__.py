"""Timers, data sets and services that the benchmarks share."""
