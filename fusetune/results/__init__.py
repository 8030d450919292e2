"""Measurements: their record, the store that keeps them, and what they add up to."""
