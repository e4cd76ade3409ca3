"""Reading ONNX models. It needs the extra `onnx`."""
