"""Guarantees from held-out data."""
