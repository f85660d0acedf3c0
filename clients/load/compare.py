"""Sends the same requests to two versions of a model, and measures how the outputs moved."""

import itertools
from collections.abc import Callable
from typing import Any, Literal

import numpy as np
from pydantic import BaseModel

from ...errors import InvalidArgumentError, listed, quoted
from ...protos import coldrow_v1_pb2 as pb
from ...result import Result
from ...wire.messages import write_tensor
from ...wire.ranking import CANDIDATES, UNKNOWN
from ...workload.rankings import requests_for
from ...workload.traces.summary import TraceSummary
from ...workload.traffic import Traffic, recipe_of
from ..client import Client
from ..connection import result_of

_KEPT_VALUES = 250_000
_LOAD_SECONDS = 600
_QUANTILES = {"p1": 0.01, "p50": 0.5, "p90": 0.9, "p99": 0.99}


class Movement(BaseModel):
    """How one output moved. Pairs in which either value is NaN or infinite count in `not_finite` alone."""

    values: int
    not_finite: tuple[int, int]  # These are the counts in the old version and in the new one.
    old_mean: float | None = None
    new_mean: float | None = None
    mean_abs_diff: float | None = None
    max_abs_diff: float | None = None
    # The fields below, except `same_top`, are computed from the first 250,000 values.
    old_quantiles: dict[str, float] = {}
    new_quantiles: dict[str, float] = {}
    abs_diff_quantiles: dict[str, float] = {}
    pearson: float | None = None  # None when either side is constant.
    spearman: float | None = None
    same_top: float | None = None  # The share of requests whose best sample stayed, where a sample has one score.


class Comparison(BaseModel):
    format_version: Literal[1] = 1
    model: str
    old_version: int
    new_version: int
    traffic: Traffic
    requests: int
    outputs: dict[str, Movement]
    notes: list[str]
    trace: TraceSummary | None = None


class Pairs:
    """Gathers one output's old and new values, in bounded memory."""

    def __init__(self) -> None:
        self._kept: list[np.ndarray] = []
        self._count = self._ranked = self._same_top = 0
        self._sums, self._not_finite, self._largest = np.zeros(3), np.zeros(2, np.int64), 0.0

    def add(self, old: np.ndarray, new: np.ndarray) -> None:
        pairs = np.stack([old.ravel(), new.ravel()]).astype(np.float64)
        finite = np.isfinite(pairs)
        self._not_finite += (~finite).sum(1)
        if old.ndim and old.size == len(old) > 1 and finite.all():
            self._ranked += 1
            self._same_top += int(old.argmax() == new.argmax())
        pairs = pairs[:, finite.all(0)]
        differences = np.abs(pairs[1] - pairs[0])
        self._sums += [*pairs.sum(1), differences.sum()]
        self._largest = max(self._largest, differences.max(initial=0))
        if self._count < _KEPT_VALUES:
            self._kept.append(pairs[:, : _KEPT_VALUES - self._count])
        self._count += len(differences)

    def movement(self) -> Movement:
        not_finite = (int(self._not_finite[0]), int(self._not_finite[1]))
        if not self._count:
            return Movement(values=0, not_finite=not_finite)
        old, new = np.concatenate(self._kept, 1)
        old_mean, new_mean, mean_abs_diff = self._sums / self._count
        return Movement(
            values=self._count,
            not_finite=not_finite,
            old_mean=old_mean,
            new_mean=new_mean,
            mean_abs_diff=mean_abs_diff,
            max_abs_diff=self._largest,
            old_quantiles=_quantiles(old),
            new_quantiles=_quantiles(new),
            abs_diff_quantiles=_quantiles(np.abs(new - old)),
            pearson=_correlation(old, new),
            spearman=_correlation(_ranks(old), _ranks(new)),
            same_top=self._same_top / self._ranked if self._ranked else None,
        )


class CompareClient(Client):
    def compare(
        self, old: int, new: int, traffic: Traffic, requests: int, on_request: Callable[[], None] = lambda: None
    ) -> Comparison:
        """Compares two versions, which the server loads on demand. The comparison stops early if a trace ends."""
        model = _common_model(*(self.metadata(version=version, timeout=_LOAD_SECONDS) for version in (old, new)))
        source = requests_for(model, traffic)
        outputs: dict[str, Pairs] = {}
        unmatched: set[str] = set()
        sent, unknown = 0, set[int]()
        for message in itertools.islice(source.messages(), requests):
            if traffic.candidates:
                before, after = self._scores_of_common_items(message, old, new, unknown)
            else:
                before, after = (self._answer(source.method, message, version) for version in (old, new))
            for name in dict.fromkeys([*before, *after]):
                if name in before and name in after and before[name].shape == after[name].shape:
                    outputs.setdefault(name, Pairs()).add(before[name], after[name])
                else:
                    unmatched.add(name)
            sent += 1
            on_request()

        movements = {name: pairs.movement() for name, pairs in outputs.items() if name not in unmatched}
        notes = source.notes()
        if unknown and not (outputs or unmatched):
            raise InvalidArgumentError(
                f"None of the candidates, such as {min(unknown)}, is in the catalogs of both versions. "
                "Give --items the ids of the catalog's items."
            )
        if unknown:
            notes.append(f"{len(unknown):,} item(s) are left out, as a version's catalog lacks them.")
        if unmatched:
            notes.append(
                f"Not compared, as one version lacks them or their shapes differ: {listed(sorted(unmatched))}."
            )
        for name, movement in movements.items():
            for version, count in zip((old, new), movement.not_finite, strict=True):
                if count:
                    notes.append(f"Version {version} gave {count:,} NaN or infinite values of {quoted(name)}.")
        return Comparison(
            model=model.name,
            old_version=old,
            new_version=new,
            traffic=traffic,
            requests=sent,
            outputs=movements,
            notes=notes,
            trace=source.trace.summarize() if source.trace else None,
        )

    def _scores_of_common_items(self, message: Any, old: int, new: int, unknown: set[int]) -> list[dict[str, Any]]:
        """Ranks the candidates that both catalogs have, and adds the others to `unknown`."""
        message.skip_unknown = True
        while True:
            answers = [self._answer("Rank", message, version) for version in (old, new)]
            lacking = np.concatenate([answer.pop(UNKNOWN) for answer in answers])
            first, second = (answer.pop(CANDIDATES) for answer in answers)
            unknown.update(lacking.tolist())
            if not len(common := first[np.isin(first, second)]):
                return [{}, {}]
            if np.array_equal(first, second):
                return [dict(answer) for answer in answers]
            write_tensor(message.candidates, common, flat=True)

    def _answer(self, method: str, message: Any, version: int) -> Result:
        message.version = version
        return result_of(self._call(getattr(next(self._inference), method), message, None))


def _common_model(old: pb.ModelMetadata, new: pb.ModelMetadata) -> pb.ModelMetadata:
    """Returns `old`, narrowed to the requests that `new` takes too."""

    def inputs(model: pb.ModelMetadata) -> set[str]:
        dense = {f"{t.name} {t.shape[1:]}" for t in model.dense_inputs}
        return (
            {feature.name for feature in model.features if not feature.computed}
            | dense
            | ({"a dense part"} if model.outputs else set())
        )

    if different := inputs(old) ^ inputs(new):
        raise InvalidArgumentError(
            f"Versions {old.version} and {new.version} cannot take the same requests, as only one of them has "
            f"{listed(sorted(different))}. Compare versions with the same inputs."
        )
    others = {feature.name: feature for feature in new.features}
    for feature in (feature for feature in old.features if not feature.computed):
        other = others[feature.name]
        feature.weighted |= other.weighted
        feature.id_limit = min(filter(None, (feature.id_limit, other.id_limit)), default=0)
        feature.max_length = min(filter(None, (feature.max_length, other.max_length)), default=0)
    if (recipe := recipe_of(old)) and (other_recipe := recipe_of(new)):
        limits = {field.name: field.id_limit for field in other_recipe.fields}
        limits = {f.name: max(f.first_id + 1, min(f.id_limit, limits.get(f.name, f.id_limit))) for f in recipe.fields}
        fields = [field.model_copy(update={"id_limit": limits[field.name]}) for field in recipe.fields]
        old.recipe = recipe.model_copy(update={"fields": fields}).model_dump_json()
    return old


def _quantiles(values: np.ndarray) -> dict[str, float]:
    return dict(zip(_QUANTILES, np.quantile(values, list(_QUANTILES.values())).tolist(), strict=True))


def _ranks(values: np.ndarray) -> np.ndarray:
    """Equal values share the mean of their ranks."""
    _, inverse, counts = np.unique(values, return_inverse=True, return_counts=True)
    return (np.cumsum(counts) - (counts - 1) / 2)[inverse]


def _correlation(old: np.ndarray, new: np.ndarray) -> float | None:
    return float(np.corrcoef(old, new)[0, 1]) if np.ptp(old) and np.ptp(new) else None
