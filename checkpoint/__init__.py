"""A model's files, read without torch."""
