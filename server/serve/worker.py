"""One of several processes that serve one port.

Worker 0 leads. It alone watches the model folder, checks and warms new versions, and takes the
admin calls. It writes down which versions it serves, and the others follow.
"""

import contextlib
import functools
import json
import logging
import multiprocessing
import os
import threading
import time
from collections.abc import Callable
from typing import Any, NamedTuple

from ..config.settings import Settings
from ..errors import BundleError, ColdrowError, UnavailableError
from ..kernels.memory import SharedMemory
from ..models.footprint import Provision
from ..models.loaded_model import LoadedModel
from ..models.loader import Loader
from ..models.split import Split
from ..models.versions import VersionPolicy
from ..protos import processes_pb2 as pb
from ..rpc.calls import Call, Method
from ..rpc.services import admin
from ..rpc.services.updates import caller_of
from ..system.error_messages import error_from_message, error_to_message
from ..system.patience import PatientLock
from ..system.sockets import Handlers, decode
from ..updates.writer.client import WriterClient
from .metrics_port import Registry
from .server import Server
from .worker_sockets import WorkerSockets, metrics_to_message

log = logging.getLogger(__name__)

_LEADER = 0
_SYNC_SECONDS = 0.25


class _LeaderState(NamedTuple):
    """What the leader has written down about one model."""

    pinned: int | None = None
    unloaded: bool = False
    serving: int | None = None
    contents: str = ""  # A version's number can come back with other contents, or with a new overlay.
    is_waiting: bool = False
    split: str = ""  # As JSON.

    def policy(self, of_leader: bool) -> VersionPolicy:
        split = Split.model_validate_json(self.split) if self.split else None
        if of_leader:
            return VersionPolicy(self.pinned, self.unloaded, split=split)
        return VersionPolicy(self.serving, self.unloaded, not (self.serving or self.unloaded), split)


class _FollowingLoader(Loader):
    """The leader has checked the files, and the cache that it warmed is everyone's."""

    is_leader = False

    def check_pages(self, model: LoadedModel, old: LoadedModel | None) -> None:
        return None

    def warm(self, name: str, model: LoadedModel, old: LoadedModel | None) -> Callable[[], None]:
        return lambda: None

    def save_hot_set(self, name: str, model: LoadedModel) -> None:
        return None


class Worker(Server):
    def __init__(
        self,
        settings: Settings,
        writer: WriterClient | None,
        provision: Provision,
        sockets: WorkerSockets,
        index: int,
        on_ready: Callable[[list[str] | None], None],
    ) -> None:
        self._sockets, self._index, self._on_ready = sockets, index, on_ready
        self._is_leader, self._leader_waits = index == _LEADER, False
        self._state_file = sockets.folder / "state.json"
        self._syncing = PatientLock(f"Worker {index}'s change of version")
        self._sync_thread = threading.Thread(target=self._keep_in_sync, name="coldrow-sync", daemon=True)
        self._poll_seconds, self._polled_at = settings.poll_seconds, time.monotonic()
        if not self._is_leader:
            settings = settings.model_copy(update={"poll_seconds": 0})
        loader_type = Loader if self._is_leader else _FollowingLoader
        super().__init__(settings, writer, provision, SharedMemory(sockets.folder), loader_type)
        if self._state_file.exists():
            # A leader that replaces a dead one takes over its pins. A model whose folder has gone is left out.
            states = self._read_states()
            self._repository.discover()
            for name, served in self._repository.models.items():
                served.policy = states.get(name, _LeaderState()).policy(self._is_leader)

    def _first_policies(self) -> dict[str, VersionPolicy]:
        while not (self._is_leader or self._state_file.exists()):
            if not _supervisor_lives():
                raise UnavailableError("The supervisor has gone.")
            time.sleep(0.05)
        return {} if self._state_file.exists() else super()._first_policies()

    def _open_side_ports(self) -> None:
        handlers: Handlers = {
            "GetMetrics": lambda _: metrics_to_message(self._metrics.collect()),
            "IsReady": lambda _: pb.Readiness(is_ready=self._is_ready()),
            "Sync": self._sync_on_command,
            "Administer": functools.partial(self._administer, super()._admin_methods()),
        }
        self._sockets.answer(self._index, handlers)
        self._sync()
        self._sync_thread.start()

    def _drain(self) -> None:
        super()._drain()
        if self._sync_thread.is_alive():
            self._sync_thread.join()

    def _keep_in_sync(self) -> None:
        while not self._draining:
            time.sleep(_SYNC_SECONDS)
            try:
                self._sync()
            except Exception:
                if not self._draining:
                    log.exception("a worker cannot keep in step with the others")

    def _announce(self, port: int, models: list[str] | None) -> None:
        self._on_ready(models)

    def _is_waiting(self) -> bool:
        return super()._is_waiting() or self._leader_waits

    def _tick(self) -> bool:
        return super()._tick() and _supervisor_lives()

    def _is_busy(self) -> bool:
        """The leader cannot see the others' traffic, so once the server is up it always assumes some."""
        return self._state_file.exists()

    def _registry(self) -> Registry:
        return Registry(self._sockets.metrics)

    def _admin_methods(self) -> dict[str, Method]:
        def forward(name: str, request: Any, call: Call) -> Any:
            passed_on = pb.AdminRequest(method=name, request=request.SerializeToString())
            answer = self._sockets.ask(_LEADER, "Administer", passed_on, caller=caller_of(call))
            return decode(admin.SERVICE.methods_by_name[name].output_type, answer.response)

        return {
            name: method if name == "GetMetrics" else Method(method.level, functools.partial(forward, name))
            for name, method in super()._admin_methods().items()
        }

    def _administer(self, methods: dict[str, Method], passed_on: pb.AdminRequest) -> pb.AdminResponse:
        method = methods[passed_on.method]
        request = decode(admin.SERVICE.methods_by_name[passed_on.method].input_type, passed_on.request)
        handle: Callable[..., Any] = method.handle  # Admin handlers need nothing of the call.
        try:
            response = handle(request, None)
        finally:
            faults = self._sync_everyone() if method.level == "change" else {}
        if getattr(response, "name", None) in faults:
            raise faults.pop(response.name)  # Left in `faults`, the error would be in a cycle with this frame.
        return pb.AdminResponse(response=response.SerializeToString())

    def _sync_everyone(self) -> dict[str, ColdrowError]:
        """Returns an error for each model in which some worker cannot follow the leader."""
        self._sync()
        faults = {}
        for follower in range(1, self._sockets.count):
            with contextlib.suppress(UnavailableError):  # A follower that is restarting will read the file.
                for fault in self._sockets.ask(follower, "Sync", pb.Empty()).faults:
                    faults[os.fsdecode(fault.model)] = error_from_message(fault.error)
        return faults

    def _sync_on_command(self, _: pb.Empty) -> pb.SyncFaults:
        response = pb.SyncFaults()
        for model, reason in self._sync(on_command=True).items():
            response.faults.add(model=os.fsencode(model), error=error_to_message(BundleError(reason)))
        return response

    def _sync(self, on_command: bool = False) -> dict[str, str]:
        """Returns, for each model in which this worker cannot follow the leader, the reason."""
        with self._syncing.held():
            if not self._is_leader:
                return self._follow(on_command)
            self._write_states()
            return {}

    def _write_states(self) -> None:
        states = {}
        for name, served in self._repository.models.items():
            policy, serving = served.policy, served.serving
            version = serving.version if serving else None
            split = policy.split.model_dump_json() if policy.split else ""
            states[name] = _LeaderState(
                policy.pinned, policy.unloaded, version, _contents_of(serving), served.is_waiting, split
            )
        if not self._state_file.exists() or self._read_states() != states:
            draft = self._state_file.with_suffix(".tmp")
            draft.write_text(json.dumps(states))
            draft.replace(self._state_file)

    def _read_states(self) -> dict[str, _LeaderState]:
        return {name: _LeaderState(*fields) for name, fields in json.loads(self._state_file.read_text()).items()}

    def _follow(self, on_command: bool) -> dict[str, str]:
        states, faults = self._read_states(), {}
        poll = on_command or 0 < self._poll_seconds <= time.monotonic() - self._polled_at
        self._polled_at = time.monotonic() if poll else self._polled_at
        if states.keys() - self._repository.models.keys():
            self._repository.discover()
        for name, served in self._repository.models.items():
            # A restarted leader does not know a model whose folder has gone, so no command could unload it.
            state = states.get(name, _LeaderState(unloaded=served.serving is not None or served.policy.unloaded))
            policy = state.policy(of_leader=False)
            is_behind = policy != served.policy or (state.serving and state.contents != _contents_of(served.serving))
            if is_behind or (on_command and policy.split):
                retry = on_command or policy != served.policy
                served.policy = policy
                served.follow(retry=retry)
                try:
                    (served.refresh if on_command else served.refresh_if_due)()
                except ColdrowError as error:  # It may still have rows that the command has discarded.
                    faults[name] = f"Worker {self._index} cannot reopen the updates, and serves older rows: {error}"
            elif poll:
                served.drop_stale_side_versions()
            for version in policy.split.versions if policy.split else [state.serving or 0]:
                if reason := served.failures().get(version):
                    faults[name] = f"Worker {self._index} cannot load version {version}, which others serve: {reason}"
        self._leader_waits = any(state.is_waiting for state in states.values())
        return faults


def _contents_of(model: LoadedModel | None) -> str:
    return f"{model.version} {model.digest} {model.overlay and model.overlay.folder.name}" if model else ""


def _supervisor_lives() -> bool:
    parent = multiprocessing.parent_process()
    return parent is not None and parent.is_alive()
