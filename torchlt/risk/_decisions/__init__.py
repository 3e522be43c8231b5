"""Rules that are chosen on held-out data, with a guarantee on what they then do."""
