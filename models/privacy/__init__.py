"""Differential privacy: an agent trains on synthetic rows, which it samples from noised histograms of its own."""
