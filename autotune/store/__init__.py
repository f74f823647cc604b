"""Persistent state of a sweep: the cache file, stored engines and the winner file."""
