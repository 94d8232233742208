"""Finding and reading a model's files: weights, adapters, tokenizers and generation settings."""
