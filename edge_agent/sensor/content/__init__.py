"""Compiled analysis of application messages, which runs after the packet parsers and fills the derived columns.

Each protocol family is a separate kernel with its own state. As in the parsers, each read is checked against `end`.
"""
