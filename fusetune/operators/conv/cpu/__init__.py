"""The `conv` family, for the CPU: direct, Winograd and depthwise kernels."""
