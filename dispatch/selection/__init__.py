"""Choosing an implementation: the registry, forcing, the adapter and the descriptor."""
