"""Compiled forward and backward passes, without bounds checks. Call them through `training.numba_trainer`."""
