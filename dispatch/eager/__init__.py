"""One call at a time: its key, the cache, its problem, and the primitive that runs its schedule."""
