"""The HTTP API: from a request body to tokenized requests, and from their text back to a response."""
