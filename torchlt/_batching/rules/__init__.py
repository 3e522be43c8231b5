"""Batching rules for the calls where vmap is slow, or would lose the layout."""
