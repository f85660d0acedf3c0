"""The gRPC services, with access control and metrics."""
