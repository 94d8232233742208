"""Batching the requests of a tensor model, and sentence embeddings."""
