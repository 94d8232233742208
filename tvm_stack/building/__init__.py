"""A whole build: importing, checking, quantizing, compiling and writing the artifact."""
