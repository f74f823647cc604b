"""Backends, which build and run engines."""
