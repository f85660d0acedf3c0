"""Traffic models and traces, for the planner and the load test alike."""
