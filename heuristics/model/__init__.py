"""What a running program needs: the cost model, pricing, and the perf log."""
