"""Crash-safe local storage: atomic files, state files and SQLite databases."""
