"""Replicas of one model on this machine, behind vllm-router. Requests never pass through this code."""
