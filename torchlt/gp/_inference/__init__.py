"""Methods that take a prior and some targets to an evidence and a posterior."""
