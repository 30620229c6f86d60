"""The process that turns generated tokens into text."""
