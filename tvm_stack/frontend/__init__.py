"""Importing models into Relax."""
