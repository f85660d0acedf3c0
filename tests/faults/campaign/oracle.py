"""All that one served model may answer. It never learns a row from the server."""

import contextlib
import itertools
from typing import NamedTuple

import coldrow
from coldrow.bundle.folder import ModelFolder, versions_in

from .choice import Choice, Shelf

CHOICE, DISCARDS = "choice", "discards"
_NO_EVICTION = frozenset([None])


class Moment(NamedTuple):
    beliefs: int
    acknowledged: int
    sent: int


class Oracle:
    """A change that is under way, or whose call has failed, may or may not have happened.

    So a **belief** is a set of possible values: of the operator's choice, of the ranges of updates that were discarded,
    and of each version's last eviction. An answer must fit the beliefs of some moment during its call.
    """

    def __init__(self, kind, folder, trims_its_log):
        self.kind, self.folder, self.trims_its_log = kind, folder, trims_its_log
        self.versions, self.updates = {}, []
        self.sent = self.acknowledged = 0
        self.is_disk_full = False
        self._digests = {}
        self._beliefs = [{CHOICE: frozenset([Choice(1)]), DISCARDS: frozenset([frozenset()])}]

    @property
    def choices(self):
        return self._beliefs[-1][CHOICE]

    @property
    def choice(self):
        """Between two steps, the choices differ at most in a pin that a split hides."""
        return min(self.choices)

    @property
    def drawn(self):
        """The last update's sequence, once all that have been drawn are sent."""
        return max([self.sent, *(update.sequence for update in self.updates[-1:])])

    def now(self):
        return Moment(len(self._beliefs), self.acknowledged, self.sent)

    def shelf(self, choice):
        versions = versions_in(self.folder)
        behind = {v for v in versions if self.trims_its_log and self.versions[v].update_sequence < self.sent}
        return Shelf(versions, set(versions if self.is_disk_full else behind) - {choice.serving})

    def kept_updates(self, discards):
        return [u for u in self.updates if not any(after < u.sequence <= through for after, through in discards)]

    def counts_after(self, sequence):
        return {sum(u.sequence > sequence for u in self.kept_updates(each)) for each in self._beliefs[-1][DISCARDS]}

    def choosing(self, command, *arguments):
        return self._changing({CHOICE: lambda choice: command(choice, self.shelf(choice), *arguments)})

    def evicting(self):
        passes = range(self.acknowledged, self.drawn + 1)
        return self._changing({self._digest(self.choice.serving): lambda _: passes})

    def discarding(self, after):
        """A discard that reaches back before a flush starts from the version's own files, which no pass has touched."""
        if after >= self.sent:
            return contextlib.nullcontext()
        evictions = dict.fromkeys(self._evicted(), lambda at: {None, at if at is not None and at <= after else None})
        return self._changing(evictions | {DISCARDS: lambda discards: [discards | {(after, self.sent)}]})

    def settle(self, status):
        """Keeps the choices that the server shows."""
        shown = frozenset(choice for choice in self.choices if choice.is_shown_by(status))
        assert shown, f"the server shows\n{status}and should show one of {set(self.choices)}"
        for version, reason in status.failed_versions.items():
            assert version in self.shelf(min(shown)).doubtful and "have left the log" in reason, reason
        self._believe({CHOICE: shown})

    def settle_eviction(self, version, passes):
        """Evicted rows must not come back while the version stays loaded."""
        if all(version in choice.answering for choice in self.choices) and self._digest(version) in self._evicted():
            self._believe({self._digest(version): frozenset(passes)})

    def answering(self, began, ended):
        return set().union(*(choice.answering for choice in self._during(CHOICE, began, ended)))

    def possible(self, version, sequence, began, ended):
        """Pairs of a last eviction and the contents that the version may have had after that update."""
        passes = self._during(self._digest(version), began, ended)
        for discards, at in itertools.product(self._during(DISCARDS, began, ended), passes):
            if at is None or at <= sequence:
                updates = [update for update in self.kept_updates(discards) if update.sequence <= sequence]
                yield at, self.versions[version].contents(updates).evicted_at(at)

    def _during(self, key, began, ended):
        return set().union(*(each.get(key, _NO_EVICTION) for each in self._beliefs[began.beliefs - 1 : ended.beliefs]))

    def _evicted(self):
        return self._beliefs[-1].keys() - {CHOICE, DISCARDS}

    def _digest(self, version):
        """Versions that are copies of each other share their evictions."""
        if version not in self._digests:
            self._digests[version] = ModelFolder.at(self.folder).open(version).manifest.digest()
        return self._digests[version]

    @contextlib.contextmanager
    def _changing(self, outcomes):
        before = {key: self._beliefs[-1].get(key, _NO_EVICTION) for key in outcomes}
        after = {key: frozenset().union(*map(outcomes[key], before[key])) for key in outcomes}
        self._believe({key: before[key] | after[key] for key in outcomes})
        try:
            yield
        except coldrow.InvalidArgumentError:  # A refusal changes nothing.
            self._believe(before)
            raise
        self._believe(after)

    def _believe(self, changes):
        """The server may drop the base of a version that is not loaded, and its evictions with it."""
        beliefs = self._beliefs[-1] | changes
        loaded = set.intersection(*(set(map(self._digest, choice.loaded)) for choice in beliefs[CHOICE]))
        idle = beliefs.keys() - {CHOICE, DISCARDS} - loaded
        self._beliefs.append(beliefs | {digest: beliefs[digest] | _NO_EVICTION for digest in idle})
