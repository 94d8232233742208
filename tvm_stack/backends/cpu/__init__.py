"""CPU libraries."""
