"""AMD GPUs at run time."""
