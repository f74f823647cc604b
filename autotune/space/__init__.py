"""Knobs, expressions and routes."""
