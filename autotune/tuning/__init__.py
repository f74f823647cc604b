"""The parent process's side of a sweep, a single run and a verification."""
