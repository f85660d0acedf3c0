"""Traffic for a running server: `coldrow loadtest`, `coldrow compare`, and the trace reader."""
