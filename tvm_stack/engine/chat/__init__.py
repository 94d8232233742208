"""Turns messages into a prompt, and an answer into reasoning, content and tool calls."""
