"""Loading and running a tensor model."""
