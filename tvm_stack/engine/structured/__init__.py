"""Structured output: schemas, grammars and their masks."""
