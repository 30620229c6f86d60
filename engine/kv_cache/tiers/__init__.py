"""KV beyond a worker's pools. docs/kv-tiers.md explains the rules.

`tiered_cache.py` joins the two halves that decide, `loading.py` and `saving.py`. A `connector.py` carries their orders
out in the background, on the `entries.py` of one rank in one tier: `host.py`, `folder.py` or `server.py`.
"""
