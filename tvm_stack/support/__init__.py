"""Plumbing that knows nothing of models: files, locks, child processes, the terminal and the host."""
