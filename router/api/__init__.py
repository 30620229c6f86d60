"""The HTTP API. `handler.py` shows the way of a request: parse, prepare, submit, respond."""
