"""Whole functions: trace, rewrite, fuse, assign, plan the memory, and replay."""
