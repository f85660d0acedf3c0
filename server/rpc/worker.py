"""One of several processes that serve one port.

Worker 0 leads. It alone watches the model folder, checks and warms new versions, and takes the
admin calls. It writes down which versions it serves, and the others follow.
"""

import contextlib
import functools
import json
import logging
import multiprocessing
import threading
import time
from collections.abc import Callable
from typing import Any

from ..errors import NotFoundError, UnavailableError
from ..kernels.memory import SharedMemory
from ..runtime.loader import Loader
from ..runtime.model import LoadedModel
from ..runtime.versions import Wish
from ..settings import Settings
from .calls import Method
from .listen import Registry
from .peers import Peers
from .server import Server

log = logging.getLogger(__name__)

_LEADER = 0


class _FollowingLoader(Loader):
    """The leader has checked the files, and the cache that it warmed is everyone's."""

    def check_pages(self, model: LoadedModel, old: LoadedModel | None) -> None:
        return None

    def warm(self, name: str, model: LoadedModel, old: LoadedModel | None) -> Callable[[], None]:
        return lambda: None

    def save_hot_set(self, name: str, model: LoadedModel) -> None:
        return None


class Worker(Server):
    def __init__(self, settings: Settings, peers: Peers, index: int, on_ready: Callable[[list[str]], None]) -> None:
        self._peers, self._index, self._on_ready = peers, index, on_ready
        self._leads = index == _LEADER
        self._state_file = peers.folder / "state.json"
        self._syncing = threading.Lock()
        if not self._leads:
            settings = settings.model_copy(update={"poll_seconds": 0})
        super().__init__(settings, SharedMemory(peers.folder), Loader if self._leads else _FollowingLoader)

    def _first_wishes(self) -> dict[str, Wish]:
        # A leader that replaces a dead one takes over its pins.
        while not (self._leads or self._state_file.exists()):
            if not _supervisor_lives():
                raise UnavailableError("The supervisor has gone.")
            time.sleep(0.05)
        return self._read_wishes() if self._state_file.exists() else super()._first_wishes()

    def _announce(self, port: int) -> None:
        own = super()._admin_methods()
        handlers: dict[str, Callable[..., Any]] = {
            "metrics": lambda: list(self._metrics.collect()),
            "sync": self._sync,
            "admin": lambda name, request: self._administer(own[name], request),
        }
        self._peers.answer(self._index, handlers)
        self._sync()
        self._on_ready(list(self._repository.models))

    def _tick(self) -> bool:
        self._sync()
        return super()._tick() and _supervisor_lives()

    def _is_busy(self) -> bool:
        """The leader cannot see the others' traffic, so once the server is up it always assumes some."""
        return self._state_file.exists()

    def _registry(self) -> Registry:
        return Registry(self._peers.metrics)

    def _admin_methods(self) -> dict[str, Method]:
        def forward(name: str, request: Any, _: object) -> Any:
            return self._peers.ask(_LEADER, "admin", name, request)

        return {
            name: method if name == "GetMetrics" else Method(method.level, functools.partial(forward, name))
            for name, method in super()._admin_methods().items()
        }

    def _administer(self, method: Method, request: Any) -> Any:
        handle: Callable[..., Any] = method.handle  # Admin handlers need nothing of the call.
        try:
            return handle(request, None)
        finally:
            if method.level == "change":
                self._sync()
                for follower in range(1, self._peers.count):
                    with contextlib.suppress(UnavailableError):  # One that is restarting will read the file.
                        self._peers.ask(follower, "sync")

    def _sync(self) -> None:
        with self._syncing:
            if self._leads:
                self._write_state()
            else:
                self._follow()

    def _write_state(self) -> None:
        state = {
            name: [served.wish.pinned, served.wish.unloaded, getattr(served.serving, "version", None)]
            for name, served in self._repository.models.items()
        }
        if not self._state_file.exists() or json.loads(self._state_file.read_text()) != state:
            draft = self._state_file.with_suffix(".tmp")
            draft.write_text(json.dumps(state))
            draft.replace(self._state_file)

    def _read_wishes(self) -> dict[str, Wish]:
        state = json.loads(self._state_file.read_text())
        return {
            name: Wish(pinned if self._leads else serving, unloaded)
            for name, (pinned, unloaded, serving) in state.items()
            if self._leads or serving or unloaded
        }

    def _follow(self) -> None:
        for name, wish in self._read_wishes().items():
            if name not in self._repository.models:
                self._repository.discover()
            with contextlib.suppress(NotFoundError):
                served = self._repository.find(name)
                if wish != served.wish or wish.pinned != getattr(served.serving, "version", None):
                    served.wish = wish
                    served.follow()


def _supervisor_lives() -> bool:
    parent = multiprocessing.parent_process()
    return parent is not None and parent.is_alive()
