"""Replicas of one model on this machine, behind HAProxy. Requests never pass through this code."""
