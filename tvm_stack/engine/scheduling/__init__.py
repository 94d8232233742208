"""Which tokens go into each step, and which KV pages they hold."""
