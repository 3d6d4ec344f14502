"""The implementations, and the formulas and launch plans that the two compiled back ends share."""
