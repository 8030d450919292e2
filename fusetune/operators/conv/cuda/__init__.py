"""Convolution's families for CUDA."""
