"""Data sources that are generated, not read."""
