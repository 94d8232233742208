"""ROCm libraries."""
