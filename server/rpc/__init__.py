"""The gRPC services and their transport: access, admission, errors and metrics."""
