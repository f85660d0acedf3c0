"""How a server finds its place in a shared log, and catches up before it serves."""

import functools
import logging
import time

from ...bundle.folder import Bundle
from ...errors import BundleError, NotYetError, UnavailableError, VersionNotYetError
from ...wire.remote_servers import RemoteServers
from ..live import LiveModel
from ..log import Offset
from ..replication.joining import Joining
from .follower import Follower
from .messages import WINDOW, LostError, SharedLog

log = logging.getLogger(__name__)

_AWAY_SECONDS = 10
_PAUSE_SECONDS = 0.2


class StartUp:
    def __init__(
        self, name: str, model: LiveModel, shared: SharedLog, follower: Follower, servers: RemoteServers | None
    ) -> None:
        self._name, self._model, self._address, self._follower = name, model, shared.address, follower
        self._joining = Joining(name, model, servers) if servers else None

    def run(self, origin: Bundle) -> None:
        """Returns once the server has caught up, or has a place in a log whose broker is away."""
        self._model.tidy()
        if self._model.has_orphans:  # A writer has died. Its readers are serving, and entries wait until they move on.
            return
        self._require_no_other_history()
        self._follower.origin = origin
        moved = self._follower.sequence, time.monotonic()
        while True:
            try:
                self._catch_up(origin)
                return
            except UnavailableError as error:
                if not self._has_a_place():
                    raise NotYetError(f"This server has yet to read the shared log. {error}") from None
                if self._follower.sequence != moved[0]:
                    moved = self._follower.sequence, time.monotonic()
                elif time.monotonic() - moved[1] > _AWAY_SECONDS:
                    fields = {"model": self._name, "sequence": moved[0], "error": str(error)}
                    log.warning("starting without the shared log, and perhaps with older rows", extra=fields)
                    return
            time.sleep(_PAUSE_SECONDS)

    def _catch_up(self, origin: Bundle) -> None:
        follower, updates = self._follower, self._model.log
        if not self._has_a_place():
            dropped, last = follower.bounds()
            if origin.manifest.update_sequence > last:
                raise ahead_of_the_log(origin, last)
            if updates.state.joined is not False and updates.state.sequence == self._address.after > 0:
                updates.place(Offset.at(self._address, updates.state.sequence))  # Its history leads up to this log.
            else:
                cause = f"This server has no updates, and {self._address} has none up to {dropped}."
                self._start_over(origin, LostError(cause, dropped))
        while True:
            try:
                return follower.read(lambda: follower.lag_messages == 0)
            except LostError as error:
                self._start_over(origin, error)

    def _start_over(self, origin: Bundle, lost: LostError) -> None:
        """From the version if the log reaches back to it, or else from another server's snapshot."""
        dropped, last = self._follower.bounds()
        dropped, contained = dropped if lost.is_discard else max(dropped, lost.through), origin.manifest.update_sequence
        updates, fields = self._model.log, {"model": self._name, "version": origin.version}
        if contained > last:
            raise ahead_of_the_log(origin, last)
        if contained >= dropped:
            updates.start_over(max(dropped, contained - WINDOW))
            updates.place(Offset.at(self._address, updates.state.sequence))
            log.info("following the shared log", extra=fields | {"after": updates.state.sequence})
            return
        refusal = (
            f"{lost} Version {origin.version} contains only the updates up to {contained}. Publish or restore a "
            "snapshot of a server that is up to date, or export a version with a later update_sequence."
        )
        if not self._joining:
            raise BundleError(refusal)
        if faults := self._joining.copy_for_shared_log(
            origin, max(dropped, lost.through), functools.partial(Offset.at, self._address)
        ):
            raise VersionNotYetError(f"{refusal} No other server has lent one. {faults}")

    def _has_a_place(self) -> bool:
        updates = self._model.log
        return bool(updates.offset and updates.offset.is_in(self._address, updates.state.sequence))

    def _require_no_other_history(self) -> None:
        state, offset = self._model.log.state, self._model.log.offset
        if self._has_a_place() or state.joined is False or state.sequence <= self._address.after:
            return
        source = f"the shared log {offset.log}" if offset and offset.sequence == state.sequence else "elsewhere"
        raise BundleError(
            f"The state folder has updates up to {state.sequence} that came from {source}, and {self._address} numbers "
            f"its own from {self._address.after + 1}. To go on from them, give every server and publisher a new "
            f"topic or stream with ?after={state.sequence} in its URL. To drop them, empty the state folder."
        )


def ahead_of_the_log(origin: Bundle, last: int) -> VersionNotYetError:
    return VersionNotYetError(
        f"Version {origin.version} contains the updates up to {origin.manifest.update_sequence}, and the shared log "
        f"ends at {last}. Export it with a sequence of this log, or use a new log with "
        f"?after={origin.manifest.update_sequence} in its URL."
    )
