"""Sizes, tasks, tables and terms. These are pure functions, and compile nothing."""
