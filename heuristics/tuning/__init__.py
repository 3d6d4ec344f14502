"""The offline tools: measuring, calibrating, replaying, fitting and reporting."""
