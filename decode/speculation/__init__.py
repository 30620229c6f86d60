"""Speculative decoding: what proposes drafts, and how long they should be."""
