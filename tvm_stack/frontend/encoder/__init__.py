"""Importing Hugging Face encoders, classifiers and vision models, as tensor models."""
