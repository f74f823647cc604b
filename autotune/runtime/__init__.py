"""Loads TensorRT engines and runs them with CUDA."""
