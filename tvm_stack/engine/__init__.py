"""Turns requests into steps: scheduling, pages, sampling and text. It knows no device."""
