"""Inference that stands a Gaussian term, or site, in for each point's likelihood, and revises the sites in turn."""
