"""The functions that run in workers. The parent imports them, so heavy imports are local."""
