"""The recipe for made-up requests to a model whose ids are inside its inputs, or whose inputs have free sizes.

Warm-up, the planner and the load test all make their dense inputs from it. An input's *columns* are the positions
along its fixed axes, counted in row-major order. A column that the recipe does not cover holds fractions.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Annotated, Literal

import numpy as np
from pydantic import Field

from .documents import Record

Size = Annotated[int, Field(ge=0, lt=2**32)]
Id = Annotated[int, Field(ge=0, lt=2**63)]


class Columns(Record):
    input: str
    first_column: Size
    columns: Annotated[Size, Field(gt=0)]

    @property
    def span(self) -> slice:
        return slice(self.first_column, self.first_column + self.columns)


class IdField(Columns):
    """Columns that hold ids of one kind. With `is_feature`, it is all the ids of the feature that `input` names."""

    name: str  # Flags and traces know the field by this name, such as "history" or "x[3]".
    is_feature: bool = False
    first_id: Id
    id_limit: Annotated[Id, Field(gt=0)]
    takes_any_id: bool = False  # The model hashes or clamps the ids, so the limit only bounds made-up ones.
    lookups: Annotated[list[str], Field(min_length=1)]  # These computed features depend on the field.

    @property
    def least_drawn_id(self) -> int:
        """Most models take the id 0 for padding, so made-up requests leave it out."""
        return max(self.first_id, int(self.id_limit > 2))


class Constant(Columns):
    """Columns of whole numbers that are no ids, such as lengths and masks."""

    value: Size


class Cut(Record):
    """Says that an input cuts the input `values` into bags. Edges are offsets with the end of the last bag added."""

    input: str
    kind: Literal["offsets", "edges", "lengths"]
    values: str

    def array(self, lengths: np.ndarray) -> np.ndarray:
        edges = np.concatenate([[0], lengths.cumsum()])
        return {"lengths": lengths, "offsets": edges[:-1], "edges": edges}[self.kind]


class FreeSize(Record):
    """The size that `number` stands for in the inputs' shapes. With a `feature`, it is that feature's count of ids."""

    number: Annotated[int, Field(lt=-1)]
    fixed: Size = 0
    per_sample: Annotated[float, Field(ge=0, lt=2**32)] = 0
    feature: str | None = None


class Recipe(Record):
    fields: list[IdField] = []
    constants: list[Constant] = []
    cuts: list[Cut] = []
    free_sizes: list[FreeSize] = []

    def sizes(self, samples: int, id_counts: Mapping[str, int]) -> dict[int, int]:
        """Returns the size for each negative number of the inputs' shapes. `id_counts` are by feature."""
        return {-1: samples} | {
            size.number: id_counts[size.feature] if size.feature else size.fixed + math.ceil(size.per_sample * samples)
            for size in self.free_sizes
        }

    def check(self, shapes: Mapping[str, Sequence[int]], features: Sequence[str]) -> None:
        """Raises a ValueError unless the recipe fits dense inputs of these shapes, and these sent features."""
        spans = [*self.constants, *(field for field in self.fields if not field.is_feature)]
        named = [field.input for field in self.fields if field.is_feature]
        named += [size.feature for size in self.free_sizes if size.feature]
        if not (
            all(span.input in shapes and span.span.stop <= count_columns(shapes[span.input]) for span in spans)
            and all(field.first_id < field.id_limit for field in self.fields)
            and all(len(shapes.get(cut.input, ())) == 1 and shapes.get(cut.values) for cut in self.cuts)
            and {n for shape in shapes.values() for n in shape if n < -1} == {size.number for size in self.free_sizes}
            and set(named) <= set(features)
        ):
            raise ValueError("the recipe for made-up requests does not fit the inputs")


def count_columns(shape: Sequence[int]) -> int:
    return math.prod(size for size in shape if size >= 0)


def as_columns(array: np.ndarray, shape: Sequence[int]) -> np.ndarray:
    """Returns an input of the declared `shape` as a matrix, with a row for each position along its varying axes."""
    return array.transpose(_varying_first(shape)).reshape(-1, count_columns(shape))


def from_columns(matrix: np.ndarray, shape: Sequence[int], actual: Sequence[int]) -> np.ndarray:
    """Undoes `as_columns` for an input whose shape is `actual`."""
    order = _varying_first(shape)
    return matrix.reshape([actual[axis] for axis in order]).transpose(np.argsort(order))


def _varying_first(shape: Sequence[int]) -> list[int]:
    return sorted(range(len(shape)), key=lambda axis: shape[axis] >= 0)


class DenseInputs:
    """Makes the dense inputs of requests by a recipe. `inputs` has the type and the declared shape of each."""

    def __init__(self, recipe: Recipe, inputs: Mapping[str, tuple[np.dtype, Sequence[int]]]) -> None:
        self.recipe, self.inputs = recipe, inputs
        self.fields = [field for field in recipe.fields if not field.is_feature]

    def shapes(self, sizes: Mapping[int, int]) -> dict[str, list[int]]:
        return {name: [sizes.get(size, size) for size in shape] for name, (_, shape) in self.inputs.items()}

    def id_counts(self, shapes: Mapping[str, Sequence[int]]) -> list[int]:
        """Returns the number of ids that each field has in inputs of these shapes."""
        return [self._rows(field.input, shapes) * field.columns for field in self.fields]

    def make(
        self,
        shapes: Mapping[str, Sequence[int]],
        ids: Sequence[np.ndarray],
        fractions: Callable[[tuple[int, int]], np.ndarray],
        bag_lengths: Mapping[str, np.ndarray],
    ) -> dict[str, np.ndarray]:
        """`ids` has each field's. An input that is cut gets even bags, unless `bag_lengths` has those of its own."""
        matrices = {}
        for name, (dtype, shape) in self.inputs.items():
            size = (self._rows(name, shapes), count_columns(shape))
            matrices[name] = fractions(size).astype(dtype, copy=False) if dtype.kind == "f" else np.zeros(size, dtype)
        for constant in self.recipe.constants:
            matrices[constant.input][:, constant.span] = np.array(constant.value)
        for field, field_ids in zip(self.fields, ids, strict=True):
            matrices[field.input][:, field.span] = field_ids.reshape(-1, field.columns)
        arrays = {name: from_columns(matrices[name], self.inputs[name][1], shapes[name]) for name in matrices}
        for cut in self.recipe.cuts:
            bags = shapes[cut.input][0] - (cut.kind == "edges")
            lengths = bag_lengths.get(cut.values)
            if lengths is None or len(lengths) != bags:
                lengths = even_lengths(shapes[cut.values][0], bags)
            arrays[cut.input] = cut.array(lengths).astype(self.inputs[cut.input][0])
        return arrays

    def _rows(self, name: str, shapes: Mapping[str, Sequence[int]]) -> int:
        return math.prod(actual for actual, size in zip(shapes[name], self.inputs[name][1], strict=True) if size < 0)


def even_lengths(count: int, bags: int) -> np.ndarray:
    return (count + np.arange(bags)) // max(1, bags)
