"""What every API that generates text shares: the way from a body to the engine, and back."""
