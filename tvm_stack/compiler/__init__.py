"""From an imported graph to a library for one target."""
