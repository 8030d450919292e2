"""Max and average pooling of a model's channels-last values, on the CPU."""
