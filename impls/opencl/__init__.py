"""The OpenCL back end. Pricing a problem loads no driver."""
