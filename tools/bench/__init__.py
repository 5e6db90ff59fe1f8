"""Benchmarks. Each compares one component of Block-HFL with a peer implementation in the same run."""
