"""Checking an artifact on the machine that runs it, with NumPy alone."""
