"""What the CUDA families share: the frame around a kernel's source, and a model of its time."""
