"""Loading machine code, and running it."""
