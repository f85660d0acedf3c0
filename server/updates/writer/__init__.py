"""The writer process, and the server's client for it."""
