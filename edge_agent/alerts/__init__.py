"""Groups detections into incidents, and delivers their alerts."""
