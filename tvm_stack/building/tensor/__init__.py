"""The build of a tensor model."""
