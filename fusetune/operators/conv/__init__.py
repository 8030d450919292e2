"""Convolution: `op: conv2d`, and a model's convolutions of one to three dimensions."""
