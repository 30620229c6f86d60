"""Anthropic's Messages API, served as a chat request."""
