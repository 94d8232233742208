"""The tuner's records as a build applies them, and the variants of a schedule."""
