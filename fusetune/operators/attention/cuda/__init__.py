"""Attention's families for CUDA."""
