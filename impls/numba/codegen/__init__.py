"""What numba compiles. Only a kernel that is not in the cache imports these modules."""
