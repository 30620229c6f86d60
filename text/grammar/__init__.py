"""Grammars, each compiled and followed in a process of its own, for the router's check and the workers' masks."""
