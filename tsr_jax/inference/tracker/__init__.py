"""Turns the detections in a sequence of frames into one record for each physical sign."""
