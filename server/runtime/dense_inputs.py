"""Matches a request's dense arrays with the model's inputs: first by name, and then by shape and type."""

from typing import NamedTuple

import numpy as np

from ..bundle.manifest import Argument, DenseSpec, TensorSpec
from ..errors import InvalidArgumentError, listed, quoted, suggestion
from ..wire.arguments import CALL_PREFIX, NONE_SUFFIX, text_as_array
from ..wire.inputs import LONE_DENSE_NAME, changed_values


class Matched(NamedTuple):
    """Each of the model's inputs, and each scalar that its trace has fixed, with the name that it was sent under."""

    inputs: list[tuple[TensorSpec, str]]
    scalars: list[tuple[Argument, str]]


def match_names(spec: DenseSpec, names: tuple[str, ...]) -> Matched:
    expected = [tensor.name for tensor in spec.inputs]
    sent_as = {name: name for name in names}
    scalars: list[tuple[Argument, str]] = []
    if names and all(name.startswith(CALL_PREFIX) and name not in expected for name in names):
        sent_as, scalars = _match_arguments(spec, names) if spec.arguments else (_guess_arguments(spec, names), [])
    given = [name for name in sent_as if name not in spec.ignored_inputs]
    if given == [LONE_DENSE_NAME] and len(expected) == 1:
        return Matched([(spec.inputs[0], sent_as[LONE_DENSE_NAME])], scalars)
    if given == [LONE_DENSE_NAME] and not expected and spec.ignored_inputs:
        return Matched([], scalars)
    if unknown := [name for name in given if name not in expected]:
        remedy = f"Send {{name: array}} with {listed(expected)}." if expected else "It takes none: pass None."
        raise InvalidArgumentError(f"The model has no dense input {quoted(unknown[0])}. {remedy}")
    if missing := [name for name in expected if name not in given]:
        raise InvalidArgumentError(f"The request lacks the dense input(s) {listed(missing)}.")
    return Matched([(tensor, sent_as[tensor.name]) for tensor in spec.inputs], scalars)


def _match_arguments(spec: DenseSpec, names: tuple[str, ...]) -> tuple[dict[str, str], list[tuple[Argument, str]]]:
    known: dict[str, Argument] = {}
    for argument in spec.arguments:
        known[argument.path] = argument
        if argument.position is not None:
            known[".".join([str(argument.position), *argument.path.split(".")[1:]])] = argument
    paths = [argument.path for argument in spec.arguments]
    found: dict[str, str] = {}
    nones = set()
    for name in names:
        path = name.removeprefix(CALL_PREFIX)
        if path.endswith(NONE_SUFFIX):
            nones.add(known[parameter].path if (parameter := path.removesuffix(NONE_SUFFIX)) in known else "")
            continue
        if path not in known:
            if (parent := known.get(path.rpartition(".")[0])) and parent.input in spec.ignored_inputs:
                continue  # It is an item of a list that the model never reads.
            raise InvalidArgumentError(
                f"The model was exported without the argument {quoted(path)}.{suggestion(path, paths)} "
                f"Call it like its example_inputs, which had {listed(paths)}."
            )
        if found.setdefault(known[path].path, name) != name:
            raise InvalidArgumentError(f"The argument {quoted(known[path].path)} is given twice.")
    for argument in spec.arguments:
        is_as_exported = argument.value is None if argument.path in nones else argument.is_optional
        if argument.input is None and argument.path not in found and not is_as_exported:
            raise _fixed(argument)
    sent = [(known[path], name) for path, name in found.items()]
    return {a.input: name for a, name in sent if a.input}, [(a, name) for a, name in sent if a.input is None]


def _guess_arguments(spec: DenseSpec, names: tuple[str, ...]) -> dict[str, str]:
    """A bundle of format 1, or of `export_tables`, has only its inputs' names: a path, or a path's last part."""
    known = {*(tensor.name for tensor in spec.inputs), *spec.ignored_inputs}
    sent_as: dict[str, str] = {}
    names = tuple(name for name in names if not name.endswith(NONE_SUFFIX))
    for name in names:
        path = name.removeprefix(CALL_PREFIX)
        input_name = path if path in known else path.rpartition(".")[2]
        if input_name.isdigit() and len(names) == 1:
            input_name = LONE_DENSE_NAME
        if input_name.isdigit() or sent_as.setdefault(input_name, name) != name:
            raise InvalidArgumentError(
                f"This bundle does not record its model's arguments. Give {listed(sorted(known))} by keyword, "
                "or export the model again."
            )
    return sent_as


def check_scalar(argument: Argument, sent: np.ndarray) -> None:
    value = argument.value
    if value is None or not np.array_equal(sent, text_as_array(value) if isinstance(value, str) else value):
        raise _fixed(argument)


def _fixed(argument: Argument) -> InvalidArgumentError:
    return InvalidArgumentError(
        f"The model was exported with {argument.path}={quoted(argument.value)}, and its graph holds for that value "
        "alone. Pass it, or export the model with a tensor in its place."
    )


def conform(
    spec: TensorSpec, array: np.ndarray, samples: int, is_shared: bool, free: dict[int, int], gives_ids: bool
) -> np.ndarray:
    """The array as the graph takes it. `free` gathers the request's free sizes, on which its inputs must agree."""
    is_shared = is_shared and spec.shape[:1] == [-1]
    shape = (1, *array.shape) if is_shared and array.ndim < len(spec.shape) else array.shape
    wanted = []
    for size, sent in zip(spec.shape, shape, strict=False):
        wanted.append(size if size >= 0 else free.setdefault(size, sent) if size < -1 else 1 if is_shared else samples)
    if len(shape) != len(spec.shape) or tuple(wanted) != shape:
        sizes = free | {-1: 1 if is_shared else samples}
        takes = ", ".join(str(size if size >= 0 else sizes.get(size, "any")) for size in spec.shape)
        raise InvalidArgumentError(
            f"The dense input {quoted(spec.name)} has the shape {list(array.shape)}, but the model takes [{takes}]."
        )
    if array.dtype != spec.dtype:
        with np.errstate(all="ignore"):
            converted = array.astype(spec.dtype)
        if (gives_ids or converted.dtype.kind != "f") and changed_values(array, converted, gives_ids).any():
            raise InvalidArgumentError(
                f"The dense input {quoted(spec.name)} is {spec.dtype}, "
                f"which cannot hold the {array.dtype} values given."
            )
        array = converted
    return np.broadcast_to(array, (samples, *shape[1:])) if is_shared else array
