"""Compiled packet parsers.

Numba does no bounds checks, so each parser takes the `end` offset of the readable bytes and checks it before a read.
"""
