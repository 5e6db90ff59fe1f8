"""Sampling of agents in a federation too large to plot, or to train a baseline for each."""

from collections.abc import Sequence

import numpy as np

MAX_SAMPLED_AGENTS = 32


def select_representative_agents(row_counts: Sequence[int]) -> list[int]:
    """Return the indices of all agents, or of MAX_SAMPLED_AGENTS evenly spaced by descending row count."""
    if len(row_counts) <= MAX_SAMPLED_AGENTS:
        return list(range(len(row_counts)))
    ranked = sorted(range(len(row_counts)), key=lambda index: -row_counts[index])
    return [ranked[round(rank)] for rank in np.linspace(0, len(row_counts) - 1, MAX_SAMPLED_AGENTS)]
