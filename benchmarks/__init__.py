"""Measurements, and the tools that make them. Not shipped."""
