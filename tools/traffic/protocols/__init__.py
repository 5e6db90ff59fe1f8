"""Builders of the protocol messages that attacks and benign activities share."""
