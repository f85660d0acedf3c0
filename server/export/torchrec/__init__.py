"""Reads TorchRec's modules. Nothing else imports TorchRec."""
