"""Deriving a picture recipe from a checkpoint's processor, and checking it against that."""
