"""The torch integration: operators, tracing, ONNX export and the portable backend."""
