"""A worker's ranks. The first is the worker's own process, and alone schedules.

Under tensor parallelism its executor sends every call to the other ranks, which repeat it on runners of their own. All
ranks hold the same slots and page numbers, and each has a shard of the weights and the KV. Under data-parallel
attention it sends each call to the rank that has the request. See docs/parallelism.md.
"""
