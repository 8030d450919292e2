"""Tune a whole model: its kernels, its decisions, and the one library that runs it."""
