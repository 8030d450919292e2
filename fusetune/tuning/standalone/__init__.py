"""An export's C library: its kernels with a small runtime, and neither TVM nor Python."""
