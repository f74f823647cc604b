"""ONNX models: signature, requests, references, precision and rewrites."""
