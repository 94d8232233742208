"""Relax graphs with our ops in them, as the frontends write them and the passes edit them."""
