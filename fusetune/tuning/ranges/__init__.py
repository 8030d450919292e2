"""Tune one library for a range of sizes."""
