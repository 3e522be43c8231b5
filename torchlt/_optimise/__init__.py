"""Optimisation that several fits share."""
