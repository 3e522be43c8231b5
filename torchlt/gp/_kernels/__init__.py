"""Evaluating gpytorch's kernels, and their gradients."""
