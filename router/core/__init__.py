"""The coordinator: who the workers are, where each request runs, and how it recovers."""
