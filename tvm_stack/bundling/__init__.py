"""Bundles: an artifact and the run side in one folder, for a machine that has only Python."""
