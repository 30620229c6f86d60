"""Drafts: the heads that propose tokens on the device, and lookup in the request itself."""
