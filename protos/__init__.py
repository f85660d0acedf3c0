"""The wire protocols. `make protos` generates the stubs from the .proto files."""
