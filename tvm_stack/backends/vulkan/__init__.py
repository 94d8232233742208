"""Vulkan libraries."""
