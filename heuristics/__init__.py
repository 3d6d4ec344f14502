"""The cost model, and the tools that measure, fit and judge it."""
