"""Scores the rows that sensors publish."""
