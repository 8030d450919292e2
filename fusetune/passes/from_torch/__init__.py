"""Turn a PyTorch module into an ONNX model that is known to agree with it."""
