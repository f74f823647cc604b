"""Decides whether the outputs of an engine are correct. docs/accuracy.md gives the rule."""
