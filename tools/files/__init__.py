"""Offline processing of captures and tables: detection, evaluation, extraction and label import."""
