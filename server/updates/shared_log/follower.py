"""Applies a shared log to one model, in order and without a gap.

Every message becomes an entry of the model's own update log, if only an empty one, so that log's end is the offset.
"""

import collections
import contextlib
import logging
import threading
import time
import zlib
from collections.abc import Callable

from ...bundle.folder import Bundle
from ...errors import BundleError, ColdrowError, UnavailableError
from ...system.sockets import Caller
from ..batch import Batch
from ..live import LiveModel
from ..log import Offset
from ..os_errors import explained
from .broker import Bounds, Message
from .messages import WINDOW, Assembler, BadMessageError, LostError, SharedLog, parsed

log = logging.getLogger(__name__)

# With WINDOW, this bounds how long a publisher's last batch makes others count as duplicates. A server that has come
# later cannot know of older batches, and all servers must decide alike.
_DUPLICATE_SECONDS = 3600
_ASK_EVERY_SECONDS = 1
_PAUSE_SECONDS = 0.5
_CUT_OFF_SECONDS = 5
_POLL_SECONDS = 0.1
_MOST_NAMES, _MOST_ENDS = 100, 10_000


class Follower:
    def __init__(self, name: str, model: LiveModel, shared: SharedLog, is_served: Callable[[str], bool]) -> None:
        self._name, self._model, self._shared, self._is_served = name, model, shared, is_served
        self._assembler = Assembler(shared, name)
        self.origin: Bundle | None = None  # The version that the server is starting with.
        self.fault: ColdrowError | None = None  # Why it makes no progress.
        self.duplicates: collections.deque[int] = collections.deque(maxlen=1024)  # Their sequences.
        self._applied = threading.Condition()
        self._other_names: set[str] = set()
        self._last = 0  # Of the shared log, as far as is known.
        self._heard_at = self._current_at = time.monotonic()
        self._awaited: collections.deque[tuple[int, float]] = collections.deque()  # The log's ends, and their times.
        threading.Thread(target=self._watch_the_end, name="coldrow-log-end", daemon=True).start()

    @property
    def sequence(self) -> int:
        return self._model.log.state.sequence

    @property
    def lag_messages(self) -> int:
        return max(0, self._last - self.sequence)

    @property
    def lag_seconds(self) -> float:
        """The time since it was last known to have all that the log had. It also grows while the broker is away."""
        return time.monotonic() - self._current_at

    @property
    def is_cut_off(self) -> bool:
        return isinstance(self.fault, BundleError) or time.monotonic() - self._heard_at > _CUT_OFF_SECONDS

    def bounds(self) -> Bounds:
        bounds = self._shared.bounds()
        self._last, self._heard_at = bounds.last, time.monotonic()
        return bounds

    def start(self) -> None:
        threading.Thread(target=self._follow, name="coldrow-follower", daemon=True).start()

    def wait_for(self, sequence: int, seconds: float, caller: Caller | None = None) -> bool:
        """Returns whether it has applied that update in time."""
        end = time.monotonic() + seconds
        with self._applied:
            while not self._model.has_applied(sequence):
                if (left := end - time.monotonic()) <= 0:
                    return False
                self._applied.wait(min(left, _POLL_SECONDS))
                (caller or Caller()).check()
        return True

    def read(self, is_done: Callable[[], bool] = lambda: False) -> None:
        """It reads its last message again first, to see that the log is still the one that it has followed."""
        sequence, offset, bounds = self.sequence, self._model.log.offset, self.bounds()
        if offset is None or not offset.is_in(self._shared.address, sequence):
            raise BundleError(f"The state folder has not followed {self._shared.address}. Restart the server.")
        if bounds.last < sequence:
            time.sleep(_ASK_EVERY_SECONDS)  # A new leader of the log may take a moment to know its end.
            bounds = self.bounds()
        if bounds.last < sequence:
            raise self._another_log(f"ends at update {bounds.last}, and this server has {sequence}")
        if bounds.dropped > sequence:
            raise self._lost(bounds.dropped)
        if is_done():
            return
        is_checked = offset.crc32 is None or bounds.dropped == sequence
        with contextlib.closing(self._shared.read(sequence + is_checked, lambda: self._last)) as arrivals:
            for messages in arrivals:
                for message in messages:
                    if message.number > self.sequence + 1:
                        raise self._lost(message.number - 1)
                    if message.number > self.sequence:
                        self._apply(message, sync=message is messages[-1])
                    elif message.number == sequence and not is_checked and zlib.crc32(message.data) != offset.crc32:
                        raise self._another_log(f"has another message as update {sequence} than this server has read")
                if self.sequence > sequence or not (self.lag_messages or messages):
                    self.fault = None
                if is_done():
                    return

    def _apply(self, message: Message, sync: bool) -> None:
        sequence, counted = message.number, []
        try:
            batch = self._batch_of(message)
        except BadMessageError as error:
            fields = {"model": self._name, "sequence": sequence, "error": str(error)[:500]}
            log.warning("a bad message of the shared log is skipped", extra=fields)
            batch, counted = None, ["skipped"]
        if batch and self._is_duplicate(batch):
            self.duplicates.append(sequence)
            counted = [] if batch.evict else ["duplicates"]
            batch = None
        if batch and (after := batch.discard_after) is not None:
            origins = [feed.origin for feed in self._model.feeds] or ([self.origin] if self.origin else [])
            if not all(self._model.can_discard_after(after, origin) for origin in origins):
                cause = f"Update {sequence} discards those after {after}, which this server has folded in for good."
                raise LostError(cause, sequence, is_discard=True)
        offset = Offset.at(self._shared.address, sequence, zlib.crc32(message.data))
        self._model.follow(batch or Batch(sequence, int(time.time()), []), offset, sync)
        self._model.counts.update(counted)
        with self._applied:
            self._applied.notify_all()

    def _batch_of(self, arrived: Message) -> Batch | None:
        message = parsed(arrived.data)
        if message.model == self._name:
            return self._assembler.batch_of(arrived.number, message)
        if (name := message.model[:256]) not in self._other_names and len(self._other_names) < _MOST_NAMES:
            self._other_names.add(name)
            if not self._is_served(name):
                log.warning("the shared log has updates for a model that is not served", extra={"model": name})
        return None

    def _is_duplicate(self, batch: Batch) -> bool:
        updates = self._model.log
        if batch.publisher_sequence is None or not (last := updates.last_batch_of(batch.publisher)):
            return False
        is_recent = batch.sequence - last.sequence <= WINDOW and batch.time - last.time <= _DUPLICATE_SECONDS
        return is_recent and batch.publisher_sequence <= last.publisher_sequence

    def _lost(self, through: int) -> LostError:
        lost = f"{self.sequence + 1} to {through}"
        return LostError(f"This server lacks the updates {lost}, which {self._shared.address} does not have.", through)

    def _another_log(self, finding: str) -> BundleError:
        return BundleError(
            f"The shared log {self._shared.address} {finding}: it has been made anew, or has lost messages. Export a "
            "version with the highest update_sequence that any server has, and serve it from empty state folders "
            "and a new topic or stream, whose URL has ?after= with that number."
        )

    def _follow(self) -> None:
        while True:
            try:
                self.read()
            except Exception as error:
                meaning = error if isinstance(error, ColdrowError) else explained(error)
                if isinstance(error, LostError):
                    meaning = BundleError(f"{error} It serves older rows and skips nothing. Restart it.")
                fault = meaning or UnavailableError(f"Following the shared log failed with {type(error).__name__}.")
                if str(fault) != str(self.fault):
                    level = logging.WARNING if isinstance(meaning, UnavailableError) else logging.ERROR
                    fields = {"model": self._name, "sequence": self.sequence, "error": str(fault)}
                    log.log(level, "the shared log is not being followed", extra=fields, exc_info=meaning is None)
                self.fault = fault.with_traceback(None)
            time.sleep(_PAUSE_SECONDS)

    def _watch_the_end(self) -> None:
        while True:
            asked_at = time.monotonic()
            with contextlib.suppress(ColdrowError):  # The reader reports it.
                last = self.bounds().last
                if self._awaited and (self._awaited[-1][0] == last or len(self._awaited) > _MOST_ENDS):
                    self._awaited.pop()
                self._awaited.append((last, asked_at))
            time.sleep(_POLL_SECONDS)
            while self._awaited and self._awaited[0][0] <= self.sequence and not isinstance(self.fault, BundleError):
                _, self._current_at = self._awaited.popleft()
            time.sleep(_ASK_EVERY_SECONDS)
