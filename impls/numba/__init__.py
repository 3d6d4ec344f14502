"""The CPU back end. Pricing a problem does not load numba."""
