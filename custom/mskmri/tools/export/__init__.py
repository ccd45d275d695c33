"""TorchScript, ONNX and the archive, and running them."""
