"""Calls to a server's HTTP port, polite and rude."""

import http.client
import json
import socket

import numpy as np


def call(server, path, body=None, headers=None, context=None):
    """Posts the body, which is bytes or a document, or else gets. Returns the status and the reply's document."""
    address = {"host": "127.0.0.1", "port": server.http_port, "timeout": 120}
    connection = (
        http.client.HTTPSConnection(**address, context=context) if context else http.client.HTTPConnection(**address)
    )
    try:
        data = body if body is None or isinstance(body, bytes) else json.dumps(body, default=np.ndarray.tolist)
        connection.request("GET" if body is None else "POST", path, data, headers or {})
        response = connection.getresponse()
        return response.status, json.loads(response.read())
    finally:
        connection.close()


def head(path, length, *more):
    return "\r\n".join([f"POST {path} HTTP/1.1", "Host: test", f"Content-Length: {length}", *more, "", ""]).encode()


def post(path, document):
    body = json.dumps(document).encode()
    return head(path, len(body)) + body


def sent(server, data=b""):
    """A connection that has sent these bytes."""
    connection = socket.create_connection(("127.0.0.1", server.http_port), timeout=120)
    connection.sendall(data)
    return connection


def reply_on(connection):
    response = http.client.HTTPResponse(connection)
    response.begin()
    return response.status, json.loads(response.read())


def as_json(dense, sparse):
    """The plain form of a batch, with a list of ids for each sample."""
    bags = {name: np.split(values, np.cumsum(lengths)[:-1]) for name, (values, lengths) in sparse.items()}
    return {"dense": dense, "sparse": bags}
