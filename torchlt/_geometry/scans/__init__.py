"""The member of greatest weight, by sorts and scans.

Weights are whole numbers in float64, of shape (sets, weightings, n), and the answer is a labeling of that shape.
"""
