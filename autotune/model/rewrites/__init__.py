"""Rewrites of an FP32 graph that may make its engine faster."""
