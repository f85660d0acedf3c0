"""Tells the streamer which rows of a model have changed, in TorchRec's tables and in plain ones."""

import sys
from collections.abc import Collection, Iterator
from typing import Any

import torch

from ..errors import InvalidArgumentError, listed
from .plain.touched import Touched, TouchedTables


class FollowedModel:
    """Every TorchRec table is followed. A plain embedding module is followed if its path is among `served`."""

    def __init__(self, model: torch.nn.Module, served: Collection[str]) -> None:
        if not isinstance(model, torch.nn.Module):
            raise InvalidArgumentError(f"`follow` takes a torch.nn.Module, not {type(model).__name__}.")
        self._parts: list[Any] = []
        self.names: list[str] = []
        self.remapped: list[str] = []  # The tables whose rows go by the ids of requests.
        leaves: tuple[type, ...] = ()
        if "torchrec" in sys.modules:  # Whoever has built a model with TorchRec has imported it.
            from .torchrec.touched import TouchedRows

            self._parts.append(torchrec := TouchedRows(model))
            self.names, leaves = list(torchrec.names.values()), torchrec.module_types
            self.remapped = [name for (owner, _), name in torchrec.names.items() if owner.collisions is not None]
        try:
            self._parts.append(plain := TouchedTables(model, set(served) - set(self.names), leaves))
            self.names += plain.names
            if not self.names:
                raise InvalidArgumentError(
                    f"The model has none of the served tables, which are {listed(served)}. "
                    "Follow the module that was exported, as a plain table is known by its path."
                )
        except BaseException:
            self.close()
            raise
        self.rank = max(part.rank for part in self._parts)

    def rows(self) -> Iterator[Touched]:
        return (touched for part in self._parts for touched in part.rows())

    def forget(self) -> None:
        for part in self._parts:
            part.forget()

    def close(self) -> None:
        for part in self._parts:
            part.close()
