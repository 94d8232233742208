"""Letting a device check a library and choose among its variants, once, and remembering the outcome."""
