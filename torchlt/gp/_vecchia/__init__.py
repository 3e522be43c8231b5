"""Vecchia's approximation: each block of nearby rows is conditioned on a few others, not on all."""
