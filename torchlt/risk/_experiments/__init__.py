"""Experiments over many samples."""
