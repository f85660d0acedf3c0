"""Lets KeyedJaggedTensors be traced, and tells which features reach a collection as the request sent them.

TorchRec finds a feature by adding up lengths. Here the calls that made the tensors show where it is, when they can.
"""

import contextlib
import copy
import functools
import itertools
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any
from unittest import mock

import torch
from torch.fx.experimental.symbolic_shapes import guard_int, statically_known_true
from torchrec.sparse.jagged_tensor import JaggedTensor, KeyedJaggedTensor

from ...errors import ExportError, listed, quoted
from ...system.torch_internals import assert_tensor, assume
from . import internals
from .edges import Edges, WriteWatch
from .features import inverse_indices_like

_INTEGERS = (torch.int32, torch.int64)
_FLOATS = (torch.float32, torch.float64)


class TracedFeatures:
    """Serves one call of the model, on real tensors or in a trace.

    Without `finds_parts`, features are views that are cut out by their lengths, as in TorchRec, and none is as sent.
    """

    def __init__(self, finds_parts: bool, free_sizes: Sequence[Any] = ()) -> None:
        """`free_sizes` are those of the dense inputs that the trace has left free, other than their first."""
        self._edges, self._free_sizes = Edges(finds_parts), free_sizes
        self._sent: dict[str, JaggedTensor] = {}
        self._sent_sizes: dict[int, Any] = {}  # By the `id` of a feature's lengths, this has its number of ids.
        self._cuts: dict[Any, tuple[WriteWatch, list[JaggedTensor]]] = {}
        self._own_bags: list[torch.Tensor] = []  # These inverse indices give each sample its own bag.
        self._has_misfit = False

    @property
    def parts_hold(self) -> bool:
        """If this is false after the call, the call must be made again without `finds_parts`."""
        return not (self._edges.missed_a_write or self._has_misfit)

    @contextlib.contextmanager
    def entered(self) -> Iterator[None]:
        """Replaces KeyedJaggedTensor's methods for this thread, as the model may build such tensors itself."""
        methods: dict[str, Callable[..., Any]] = {
            "__init__": functools.partial(_without_variable_batch, KeyedJaggedTensor.__init__),
            "__getitem__": lambda batch, key: copy.copy(self._bags(batch)[batch.index_per_key()[key]]),
            "to_dict": self._to_dict,
            "length_per_key": self._length_per_key,
            "offset_per_key": lambda batch: list(itertools.accumulate(self._length_per_key(batch), initial=0)),
            "sync": lambda batch: batch,
            "split": self._split,
            "permute": self._permute,
        }
        replaced: dict[str, Any] = {name: _in_this_thread(name, method) for name, method in methods.items()}
        replaced["from_jt_dict"] = staticmethod(_in_this_thread("from_jt_dict", self._from_jt_dict))
        with mock.patch.multiple(KeyedJaggedTensor, **replaced), self._edges:
            yield

    def request(self, tensors: Callable[[Any, str], torch.Tensor], samples: Any, like: KeyedJaggedTensor) -> Any:
        """Builds the model's argument for `like`. `tensors` gives a feature's values, lengths or weights."""
        for key in like.keys():  # noqa: SIM118
            values, lengths = tensors("values", key), tensors("lengths", key)
            weights = None if like.weights_or_none() is None else tensors("weights", key)
            assume(lengths.shape[0] == samples)
            assume(weights is None or weights.shape[0] == values.shape[0])
            self._sent[key] = JaggedTensor(values.to(like.values().dtype), weights, lengths.to(like.lengths().dtype))
            self._sent_sizes[id(self._sent[key].lengths())] = values.shape[0]
        if inverse := inverse_indices_like(like, samples):
            self._own_bags.append(inverse[1])
        bags = [self._sent[key] for key in like.keys()]  # noqa: SIM118
        return self._joined(like.keys(), bags, stride=samples, inverse_indices=inverse)

    def refuse_wide_ids(self, feature: str, ids: torch.Tensor) -> None:
        """The model gets a request's `ids` in the example's type. This makes the graph refuse those that do not fit."""
        if (narrow := self._sent[feature].values()).dtype != ids.dtype:
            message = f"Feature {quoted(feature)} has an id that does not fit in {narrow.dtype}, as the example's did."
            assert_tensor((narrow == ids).all(), f"{message} Export with an example of int64 ids.")

    def is_as_sent(self, feature: str, bags: JaggedTensor, weighted: bool, takes_any_id: bool) -> bool:
        """Casts that lose nothing do not count. Only a table that `takes_any_id` has ids that int32 cannot hold."""
        if (sent := self._sent.get(feature)) is None:
            return False
        id_types = (sent.values().dtype, *((torch.int64,) if takes_any_id else _INTEGERS))
        return (
            self._is_cast(bags.values(), sent.values(), id_types)
            and self._is_cast(self._lengths(bags), sent.lengths(), _INTEGERS)
            and (not weighted or self._is_cast(bags.weights_or_none(), sent.weights_or_none(), _FLOATS))
        )

    def gives_own_bags(self, inverse_indices: torch.Tensor) -> bool:
        return any(self._is_cast(inverse_indices, known, _INTEGERS) for known in self._own_bags)

    def _is_cast(self, tensor: torch.Tensor | None, source: torch.Tensor | None, types: Sequence[Any]) -> bool:
        for cast in () if tensor is None else self._edges.casts(tensor):
            if cast is source or cast.dtype not in types:
                return cast is source
        return False

    def _lengths(self, jagged: Any) -> torch.Tensor:
        given = self._edges.lengths_of(jagged.offsets()) if jagged.lengths_or_none() is None else None
        return jagged.lengths() if given is None else given

    def _bags(self, batch: KeyedJaggedTensor) -> list[JaggedTensor]:
        """Returns the batch's features, in the order of its keys."""
        if not batch.keys():
            return []
        parts = batch.values(), batch.weights_or_none(), self._lengths(batch)
        key = (len(batch.keys()), *map(id, parts))
        if key not in self._cuts or not self._cuts[key][0].holds:
            self._cuts[key] = WriteWatch([part for part in parts if part is not None]), self._cut(batch, *parts)
        return self._cuts[key][1]

    def _cut(self, batch: Any, ids: torch.Tensor, weights: torch.Tensor | None, whole: torch.Tensor) -> list[Any]:
        """`whole` has the lengths of all features."""
        count = len(batch.keys())
        for size in self._free_sizes:  # An axis with an entry for each feature is not free.
            is_open = not statically_known_true(whole.numel() % count == 0)
            if is_open and size.node.hint % count == 0 and statically_known_true(whole.numel() % size == 0):
                guard_int(size)
        stride = batch.stride()
        if count == 1:
            return [JaggedTensor(ids, weights, whole if whole.ndim == 1 else whole.reshape(-1))]

        length: Any = self._edges.fill_value(whole)
        lengths = self._edges.parts(whole, count)
        if length is not None:
            lengths = [whole.new_full((stride,), length) for _ in range(count)]
            self._edges.stands_for_view([whole, *lengths])
        elif lengths is None or not all(part.shape[0] == stride for part in lengths):
            lengths = list(whole.reshape(count, stride).unbind())

        values = self._edges.parts(ids, count)
        if values and all(map(self._fits, values[:-1], lengths)):  # The last part has what is left.
            sizes = [part.shape[0] for part in values]
        elif length is None:
            sizes = batch.length_per_key_or_none() or torch.stack([part.sum() for part in lengths]).tolist()
        else:
            sizes = [stride * length] * count

        def cut(tensor: torch.Tensor) -> Sequence[torch.Tensor]:
            parts = self._edges.parts(tensor, count)
            if parts and all(statically_known_true(p.shape[0] == n) for p, n in zip(parts, sizes, strict=True)):
                return parts
            return tensor.split(sizes) if length is None else tensor.unflatten(0, (count, sizes[0])).unbind()

        each_weights = [None] * count if weights is None else cut(weights)
        return list(map(JaggedTensor, cut(ids), each_weights, lengths))

    def _fits(self, part: torch.Tensor, lengths: torch.Tensor) -> bool:
        """A part of the ids is a feature only if that feature's lengths add up to its size.

        Where their sum is not known, the part is taken for the feature, and the graph checks that on every request.
        """
        size = part.shape[0]
        if (length := self._edges.fill_value(lengths)) is not None:
            return statically_known_true(size == lengths.shape[0] * length)
        for cast in itertools.takewhile(lambda cast: cast.dtype in _INTEGERS, self._edges.casts(lengths)):
            if id(cast) in self._sent_sizes:
                return statically_known_true(size == self._sent_sizes[id(cast)])
        if not torch.compiler.is_exporting():
            self._has_misfit |= bool(lengths.sum() != size)
        else:
            assume(lengths.sum().item() == size)
        return True

    def _joined(self, keys: Sequence[str], bags: Sequence[JaggedTensor], **options: Any) -> KeyedJaggedTensor:
        if not bags:
            return KeyedJaggedTensor.empty()
        weights = [part for jagged in bags if (part := jagged.weights_or_none()) is not None]
        values, lengths = (
            torch.cat([jagged.values() for jagged in bags]),
            torch.cat([self._lengths(jagged) for jagged in bags]),
        )
        return KeyedJaggedTensor(list(keys), values, torch.cat(weights) if weights else None, lengths, **options)

    def _from_jt_dict(self, jt_dict: Mapping[str, JaggedTensor]) -> KeyedJaggedTensor:
        strides = [[self._lengths(bags).shape[0]] for bags in jt_dict.values()]
        return self._joined(list(jt_dict), list(jt_dict.values()), stride_per_key_per_rank=strides)

    def _to_dict(self, batch: KeyedJaggedTensor, compute_offsets: bool = True) -> dict[str, JaggedTensor]:
        bags = map(copy.copy, self._bags(batch))
        return internals.cached_dict(batch, dict(zip(batch.keys(), bags, strict=True)))

    def _length_per_key(self, batch: KeyedJaggedTensor) -> list[int]:
        return [bags.values().shape[0] for bags in self._bags(batch)]

    def _permute(self, batch: KeyedJaggedTensor, indices: list[int], indices_tensor: Any = None) -> KeyedJaggedTensor:
        keys, bags = batch.keys(), self._bags(batch)
        return self._joined([keys[i] for i in indices], [bags[i] for i in indices], stride=batch.stride())

    def _split(self, batch: KeyedJaggedTensor, segments: list[int]) -> list[KeyedJaggedTensor]:
        spans = itertools.pairwise(itertools.accumulate(segments, initial=0))
        return [batch if end - first == len(batch.keys()) else self._view(batch, first, end) for first, end in spans]

    def _view(self, batch: KeyedJaggedTensor, first: int, end: int) -> KeyedJaggedTensor:
        """Returns the features from `first` to before `end`."""
        if self._edges.finds_parts:
            view = self._permute(batch, list(range(first, end)))
            self._edges.stands_for_view([t for b in (batch, view) for t in (b.values(), b.weights_or_none())])
            self._edges.stands_for_view([batch.lengths_or_none(), view.lengths()])
            return view
        sizes, stride = self._length_per_key(batch), batch.stride()
        thirds = [sum(sizes[:first]), sum(sizes[first:end]), sum(sizes[end:])]
        weights = None if batch.weights_or_none() is None else batch.weights().split(thirds)[1]
        lengths = batch.lengths().narrow(0, first * stride, (end - first) * stride)
        return KeyedJaggedTensor(batch.keys()[first:end], batch.values().split(thirds)[1], weights, lengths)


def _without_variable_batch(construct: Callable[..., None], batch: Any, *args: Any, **options: Any) -> None:
    """TorchRec keeps a variable batch's sizes in a tensor, which would fix them in the trace."""
    strides = options.pop("stride_per_key_per_rank", None)
    if isinstance(strides, list) and strides:
        options["stride"] = sum(strides[0])
    construct(batch, *args, **options)
    if isinstance(strides, torch.Tensor) or any(sum(of_key) != batch.stride() for of_key in strides or ()):
        raise ExportError(
            f"The model builds a variable-batch KeyedJaggedTensor of {listed(batch.keys())}, whose sizes cannot be "
            "traced. Give every feature a bag for each sample, or build one KeyedJaggedTensor for each batch size, "
            "without stride_per_key_per_rank. A request can send a bag once for all its samples, with shared=."
        )


def _in_this_thread(name: str, replacement: Callable[..., Any]) -> Callable[..., Any]:
    """Training may go on in other threads."""
    original, thread = getattr(KeyedJaggedTensor, name), threading.get_ident()
    return lambda *args, **kwargs: (replacement if threading.get_ident() == thread else original)(*args, **kwargs)
