"""The page: the unit in which KV is held, shared and moved."""

PAGE_TOKENS = 16
