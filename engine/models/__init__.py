"""The target models, and the layers that drafts share with them."""
