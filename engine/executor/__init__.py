"""Tensor parallelism: a worker as several rank processes, each with a share of the weights and the KV.

The first rank is the worker's own process, and alone has the scheduler. Its `Leader` looks like a `Runner`, and tells
the other ranks every call, which they repeat on runners of their own. All ranks hold the same slots and page numbers.
"""
