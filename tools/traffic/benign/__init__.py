"""Benign activities. Each public function adds one activity to a TrafficBuilder."""
