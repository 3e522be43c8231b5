"""Calling a model on a batch, and scoring its output."""
