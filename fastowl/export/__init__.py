"""A tensor function as one ONNX or `torch.export` file, with standard operators only."""
