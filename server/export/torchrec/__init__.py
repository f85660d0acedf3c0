"""Reads TorchRec's modules. Their private fields are reached only through `internals`."""
