"""Moves KV cache between workers."""
