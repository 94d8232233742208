"""Pictures, sounds and source texts: preparing them, and encoding them for a decoder."""
