"""Stores recent rows, and the labels that an operator assigns to them."""
