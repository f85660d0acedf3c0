"""Requests as they travel: inputs, their messages, and gRPC channels. Clients and servers share it."""
