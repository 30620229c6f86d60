"""Benchmarks: of any server over HTTP, of our configurations against each other, and of parts alone."""
