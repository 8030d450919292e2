"""Attention's family for the CPU."""
