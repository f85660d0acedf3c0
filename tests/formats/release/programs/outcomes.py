"""Turns what a call gives into plain data, which either release can read."""

import numpy as np
from google.protobuf.json_format import MessageToDict
from google.protobuf.message import Message

import coldrow


def plain(value):
    if isinstance(value, coldrow.Result):
        arrays = [(name, np.array(array)) for name, array in value.items()]  # Their order counts too.
        return {"arrays": arrays, "version": value.version, "update_sequence": value.update_sequence}
    if isinstance(value, Message):
        return MessageToDict(value, preserving_proto_field_name=True)
    return [plain(member) for member in value] if isinstance(value, list | tuple) else value


def outcome(function, *arguments, **keywords):
    """An error is known by its class, as its words may change."""
    try:
        return plain(function(*arguments, **keywords))
    except coldrow.ColdrowError as error:
        return type(error).__name__


def keys_of(document, path=""):
    """The paths in a JSON document whose values depend on the host or the time."""
    if isinstance(document, dict):
        return {path}.union(*(keys_of(value, f"{path}.{key}") for key, value in document.items()))
    return {path}.union(*(keys_of(value, f"{path}[]") for value in document)) if isinstance(document, list) else {path}
