"""Timing statistics and the limits on an engine. Nothing here uses a GPU or starts a process."""
