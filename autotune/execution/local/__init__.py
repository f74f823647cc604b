"""Worker processes that fork from a server on this machine."""
