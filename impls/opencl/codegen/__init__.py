"""From a program to OpenCL C."""
