"""The HTTP port: KServe v2's REST protocol and plain JSON. Only a server with `http_port` imports it."""
