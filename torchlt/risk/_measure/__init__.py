"""One model's risk, on data or on a problem."""
