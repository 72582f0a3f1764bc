"""Plots and pages, from numbers."""
