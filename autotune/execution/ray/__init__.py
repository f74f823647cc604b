"""The same tasks on a Ray cluster, with no shared file system."""
