"""Finding the tower that encodes pictures or sounds in a model's own forward pass."""
