"""The oracle: plain NumPy in float64, rounded once. It shares no formula with the compiled back ends.

Each file has one family of ops, and lists them in its `FUNCTIONS`.
"""
