"""Tuning from Python."""
