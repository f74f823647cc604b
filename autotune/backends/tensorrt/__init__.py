"""Both editions of TensorRT, through their Python bindings."""
