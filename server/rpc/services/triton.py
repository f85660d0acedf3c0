"""Triton's extensions of KServe v2: model configuration, statistics and the model repository."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from prometheus_client.core import Metric

from ...config.settings import Settings
from ...errors import InvalidArgumentError, NotFoundError, listed, quoted
from ...models.repository import Repository
from ...protos import coldrow_v1_pb2 as coldrow_pb
from ...protos import kserve_pb2 as pb
from ..calls import Call, Method
from .kserve import metadata_of, plain_parameters, version_of

REPORTS = ("ModelStatistics", "RepositoryIndex")  # These may wait for other workers.


class Triton:
    def __init__(
        self,
        repository: Repository,
        settings: Settings,
        admin: Mapping[str, Method],
        collect: Callable[[], Iterable[Metric]],
    ) -> None:
        """`admin` has the methods of coldrow.v1.Admin, and `collect` gives the metrics of all workers."""
        self._repository, self._settings, self._admin, self._collect = repository, settings, admin, collect

    def methods(self) -> dict[str, Method]:
        return {
            "ModelConfig": Method("read", self._config),
            "ModelStatistics": Method("read", self._statistics),
            "RepositoryIndex": Method("read", self._index),
            "RepositoryModelLoad": Method("change", self._load),
            "RepositoryModelUnload": Method("change", self._unload),
        }

    def _config(self, request: pb.ModelConfigRequest, call: Call) -> pb.ModelConfigResponse:
        """`max_batch_size` is 0, as a feature's ids have no batch dimension. coldrow merges requests all the same."""
        model = call.model(request.name, version_of(request.version))
        metadata, config = metadata_of(model), pb.ModelConfig(name=model.name, platform="coldrow", backend="coldrow")
        for tensors, listing in ((metadata.inputs, config.input), (metadata.outputs, config.output)):
            for tensor in tensors:
                listing.add(name=tensor.name, data_type=f"TYPE_{tensor.datatype}", dims=tensor.shape)
        for described in config.input if model.manifest.catalog else ():
            described.optional = (
                True  # A ranking request leaves the items' inputs out, and a prediction the candidates.
            )
        policy = self._repository.find(request.name).policy
        if policy.pinned:
            config.version_policy.specific.versions.extend(
                sorted(policy.split.versions if policy.split else [policy.pinned])
            )
        else:
            config.version_policy.latest.num_versions = 1
        config.dynamic_batching.max_queue_delay_microseconds = round(1e3 * self._settings.max_wait_ms)
        return pb.ModelConfigResponse(config=config)

    def _statistics(self, request: pb.ModelStatisticsRequest, _: Call) -> pb.ModelStatisticsResponse:
        models = [self._repository.find(request.name)] if request.name else self._repository.models.values()
        version, response = version_of(request.version), pb.ModelStatisticsResponse()
        loaded = sorted((m.name, m.version) for served in models for m in served.loaded() if version in (0, m.version))
        if request.name and not loaded:
            raise NotFoundError(
                f"Model {quoted(request.name)} has no {f'version {version}' if version else 'version'} loaded."
            )
        totals = _totals_by_version(self._collect())
        for name, number in loaded:
            _describe(response.model_stats.add(name=name, version=str(number)), totals[name, str(number)])
        return response

    def _index(self, request: pb.RepositoryIndexRequest, call: Call) -> pb.RepositoryIndexResponse:
        _check_repository(request)
        listing: Any = self._admin["ListModels"].handle(coldrow_pb.ListModelsRequest(), call)
        response = pb.RepositoryIndexResponse()
        for model in listing.models:
            for version in sorted({*model.versions_on_disk, *model.loaded_versions}):
                if version in model.loaded_versions:
                    response.models.add(name=model.name, version=str(version), state="READY")
                elif not request.ready:
                    reason = model.failed_versions.get(version, "unloaded")
                    response.models.add(name=model.name, version=str(version), state="UNAVAILABLE", reason=reason)
        return response

    def _load(self, request: pb.RepositoryModelLoadRequest, call: Call) -> pb.RepositoryModelLoadResponse:
        _check_change(request, harmless=())
        self._admin["LoadModel"].handle(coldrow_pb.LoadModelRequest(model=request.model_name), call)
        return pb.RepositoryModelLoadResponse()

    def _unload(self, request: pb.RepositoryModelUnloadRequest, call: Call) -> pb.RepositoryModelUnloadResponse:
        _check_change(request, harmless=("unload_dependents",))  # No model depends on another.
        self._admin["UnloadModel"].handle(coldrow_pb.UnloadModelRequest(model=request.model_name), call)
        return pb.RepositoryModelUnloadResponse()


def _check_repository(request: Any) -> None:
    if request.repository_name:
        raise InvalidArgumentError("The server has one repository, without a name. Leave `repository_name` out.")


def _check_change(request: Any, harmless: tuple[str, ...]) -> None:
    _check_repository(request)
    if not request.model_name:
        raise InvalidArgumentError("The request names no model.")
    if refused := sorted(plain_parameters(request.parameters).keys() - harmless):
        raise InvalidArgumentError(
            f"The request has the parameter(s) {listed(refused)}. coldrow takes a model and its configuration from "
            "the model folder alone, so export the model there and leave them out."
        )


def _totals_by_version(families: Iterable[Metric]) -> dict[tuple[str, str], Counter[str]]:
    """Sums the metrics of rpc/version_metrics.py over the workers."""
    totals: dict[tuple[str, str], Any] = defaultdict(Counter)
    for sample in (s for family in families if family.name.startswith("coldrow_version_") for s in family.samples):
        if sample.labels["role"] == "answer":
            own_totals = totals[sample.labels["model"], sample.labels["version"]]
            name = sample.labels.get("stage") or sample.name.removeprefix("coldrow_version_")
            is_time = name == "last_answer_time_seconds"
            own_totals[name] = max(own_totals[name], sample.value) if is_time else own_totals[name] + sample.value
    return totals


def _describe(statistics: pb.ModelStatistics, totals: Mapping[str, float]) -> None:
    """The lookups count as preparing the input, and the dense part as the inference."""
    statistics.last_inference = round(1e3 * totals["last_answer_time_seconds"])
    statistics.inference_count, statistics.execution_count = (
        round(totals["samples_total"]),
        round(totals["batches_total"]),
    )
    succeeded = totals["request_seconds_count"]
    for name, count, seconds in (
        ("success", succeeded, totals["request_seconds_sum"]),
        ("fail", totals["requests_total"] - succeeded, totals["failed"]),
        ("queue", succeeded, totals["queue"]),
        ("compute_input", succeeded, totals["sparse"]),
        ("compute_infer", succeeded, totals["dense"]),
        ("compute_output", succeeded, 0),
        ("cache_hit", 0, 0),
        ("cache_miss", 0, 0),
    ):
        getattr(statistics.inference_stats, name).CopyFrom(
            pb.StatisticDuration(count=round(count), ns=round(1e9 * seconds))
        )
