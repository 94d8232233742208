"""Transcription: a sound, a window at a time, as the engine's ordinary requests."""
