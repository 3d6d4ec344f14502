"""What a kernel computes, for any sizes and any back end: expressions, programs and formulas."""
