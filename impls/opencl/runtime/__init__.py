"""Drivers, devices, memory and built kernels."""
