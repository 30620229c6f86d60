"""Draft models, and what the engine asks of a draft policy."""
