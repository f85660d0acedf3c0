"""Finds a checkpoint's tensors by the keys that the model has for them."""

import itertools
import logging
import os
import re
from collections import defaultdict
from collections.abc import Collection
from pathlib import Path
from typing import Any

import torch
from torch.multiprocessing.reductions import StorageWeakRef

from ...errors import ExportError, listed, quoted
from ...system.torch_internals import registered_tensors
from .checkpoint_files import open_checkpoint
from .sharded_tensor import read_all
from .stored_tensor import UnusableTensor

log = logging.getLogger(__name__)

# Wrapper modules put these parts into saved keys, at any depth. `_align` works out prefixes such as "module.".
_WRAPPERS = {"_dmp_wrapped_module", "_fsdp_wrapped_module", "_checkpoint_wrapped_module", "_orig_mod"}
# A quantized collection is one module, where its float original is a wrapper around another.
_WRAPPERS |= {"_embedding_module", "_embedding_bag_collection"}
_SYNONYMS = {"feature_processor": "_feature_processors"}
_TABLE_DICTS = (("embedding_bags",), ("embeddings",))
# A checkpoint may have a trainer's state beside the model's keys, and only the names tell the two apart.
_TRAINER_STATE = re.compile(
    r"(^|\.)(optim\w*|exp_avg\w*|momentum\w*|\w*scheduler\w*|rng\w*|(global_)?step|epoch)(\.|$)"
)

Key = tuple[str, ...]


class Checkpoint:
    def __init__(
        self, path: str | os.PathLike[str], model: torch.nn.Module, model_keys: list[str], prefix: str | None
    ) -> None:
        self._ties = _ties(model)
        self._path = Path(path).expanduser()
        stored = open_checkpoint(self._path)
        if prefix:
            start = prefix.rstrip(".") + "."
            if not (chosen := {key.removeprefix(start): t for key, t in stored.items() if key.startswith(start)}):
                raise ExportError(f"No key of {self._path} starts with {quoted(start)}. It has {listed(stored, 5)}.")
            stored = chosen
        self._names = list(stored)
        self._tensors = {_parts(key): tensor for key, tensor in stored.items()}
        self._dropped, self._added = self._align([_parts(key) for key in model_keys])
        self._warn_of_unused_layers(model_keys)

    def find(self, key: str) -> Any:
        """Returns the key's handle, or None. The checkpoint needs only one of the names of weights that are tied."""
        names = [_parts(key), *self._ties.get(_parts(key), ())]
        found = [self._tensors.get(self._added + name[self._dropped :]) for name in names]
        found = sorted(
            (handle for handle in found if handle is not None), key=lambda handle: isinstance(handle, UnusableTensor)
        )
        if found and isinstance(found[0], UnusableTensor):
            raise ExportError(f"{found[0].fault}.")
        return found[0] if found else None

    def get(self, key: str, shape: tuple[int, ...] | None = None) -> Any:
        if (found := self.find(key)) is None:
            raise self._missing([key])
        if shape is not None and found.shape != (shape or (1,)):
            raise ExportError(
                f"{quoted(key)} has the shape {list(found.shape)} in the checkpoint and {list(shape)} in the model. "
                "Build the model with the sizes that it was trained with."
            )
        return found

    def load_into(self, module: torch.nn.Module, tables: Collection[torch.Tensor] = ()) -> None:
        """Replaces every parameter and saved buffer, except for the tensors in `tables`."""
        state = {key: t for key, t in module.state_dict(keep_vars=True).items() if isinstance(t, torch.Tensor)}
        kept = set(map(id, tables))
        state = {key: tensor for key, tensor in state.items() if id(tensor) not in kept}
        # Tied weights stay alike, with the values of their last name, as after `load_state_dict`.
        saved_as = {id(tensor): key for key, tensor in state.items() if self.find(key) is not None}
        if missing := [key for key, tensor in state.items() if id(tensor) not in saved_as]:
            raise self._missing(missing)
        loaded = {}
        for key, tensor in state.items():
            shape = None if torch.nn.parameter.is_lazy(tensor) else tuple(tensor.shape)
            values = read_all(self.get(saved_as[id(tensor)], shape)).to(tensor.dtype)
            loaded[key] = values if shape is None else values.reshape(shape)
        module.load_state_dict(loaded, strict=False, assign=True)

    def _warn_of_unused_layers(self, model_keys: list[str]) -> None:
        """A model that was built without one of its trained layers exports well, and gives other answers."""
        known = {key[self._dropped :] for key in (*map(_parts, model_keys), *self._ties)}
        # What else lies beside a table is its optimizer's state, or the scales and ids of its rows.
        stems = {key[:-1] for key in known if key[-3:-2] in _TABLE_DICTS}
        unused = []
        for name in self._names:
            parts = _parts(name)
            key = parts[len(self._added) :]
            if parts[: len(self._added)] != self._added or key in known or key[:-1] in stems:
                continue
            if not _TRAINER_STATE.search(".".join(key)):
                unused.append(name)
        if unused:
            log.warning(
                "The checkpoint %s has the key(s) %s, which the model lacks, so export leaves them out. If they are "
                "trained layers, build the model as it was when the checkpoint was saved.",
                self._path,
                listed(unused, 20),
            )

    def _missing(self, keys: list[str]) -> ExportError:
        return ExportError(
            f"The checkpoint {self._path} lacks the key(s) {listed(keys, 10)}. It has {listed(self._names, 5)}. "
            "Build the model as it was when the checkpoint was saved."
        )

    def _align(self, wanted: list[Key]) -> tuple[int, Key]:
        """Returns how many leading parts to drop from the model's keys, and which to add, so that most keys match."""
        by_last: dict[str, list[Key]] = defaultdict(list)
        for key in self._tensors:
            by_last[key[-1]].append(key)
        shared = len(list(itertools.takewhile(lambda parts: len(set(parts)) == 1, zip(*wanted, strict=False))))
        found: dict[tuple[int, Key], set[Key]] = defaultdict(set)
        for dropped in range(shared + 1):
            for key in wanted:
                ending = key[dropped:]
                for stored in by_last[key[-1]]:
                    # A match needs three parts, because "weight" alone does not say which table it belongs to.
                    if stored[-len(ending) :] == ending and len(ending) >= min(3, len(key)):
                        found[dropped, stored[: -len(ending)]].add(stored)
        if not found:
            return 0, ()
        # The alignment that finds the most keys wins. Ties go to the longest match, and then to an exact one.
        rank = {way: (-len(keys), way[0], bool(way[1])) for way, keys in found.items()}
        best = [way for way in found if rank[way] == min(rank.values())]
        if len(best) > 1:
            raise ExportError(
                f"{self._path} holds the model several times, under {listed('.'.join(way[1]) for way in best)}. "
                "Name one with checkpoint_prefix= (--checkpoint-prefix)."
            )
        return best[0]


def _parts(key: str) -> Key:
    parts = key.replace("_dmp_wrapped_module.module.", "").split(".")
    return tuple(_SYNONYMS.get(part, part) for part in parts if part not in _WRAPPERS)


def _ties(model: torch.nn.Module) -> dict[Key, list[Key]]:
    """Maps each parameter and buffer to all the names of the same values, even for tables and on the meta device."""
    names: dict[object, list[Key]] = defaultdict(list)
    for path, module in torch.nn.Module.named_modules(model, remove_duplicate=False):
        for name, tensor in registered_tensors(module).items():
            if tensor is not None:
                names[identity(tensor)].append(_parts(f"{path}.{name}".lstrip(".")))
    return {name: tied for tied in names.values() for name in tied}


def identity(tensor: torch.Tensor) -> object:
    """Returns a key that is equal for tensors that are the same values in the same memory."""
    if type(tensor) not in (torch.Tensor, torch.nn.Parameter) or tensor.layout != torch.strided:
        return id(tensor)
    return (
        StorageWeakRef(tensor.untyped_storage()),
        tensor.dtype,
        tensor.storage_offset(),
        tensor.shape,
        tensor.stride(),
    )
