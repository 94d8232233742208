"""Choosing each weight's format, rounding it, and measuring what that loses."""
