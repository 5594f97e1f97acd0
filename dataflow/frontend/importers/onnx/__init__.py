"""ONNX models, with their control flow as frames."""
