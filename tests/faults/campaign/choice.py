"""Which versions answer after each of the operator's commands, as docs/serving.md and docs/rollouts.md describe it."""

from typing import NamedTuple


class Shelf(NamedTuple):
    """A model's versions, oldest first, and those that may not load, for a trimmed log or a full disk."""

    versions: list
    doubtful: set

    def first_of(self, versions):
        """The versions that may be the first to load."""
        for version in versions:
            yield version
            if version not in self.doubtful:
                return


class Choice(NamedTuple):
    """Each command gives the choices that may follow from it. There is only one unless a version is doubtful."""

    serving: int
    is_pinned: bool = False
    kept: int = 0  # The pin that outlasts a restart.
    shares: tuple = ()  # Pairs of a version and its percentage, oldest first.
    shadow: int = 0
    barred: frozenset = frozenset()  # Rolled back.

    @property
    def answering(self):
        return {self.serving, *dict(self.shares)}

    @property
    def loaded(self):
        return (self.answering | {self.shadow}) - {0}

    def pinned(self, shelf, version, keep):
        yield Choice(version, True, version * keep, barred=self.barred - {version})

    def unpinned(self, shelf):
        yield from Choice(self.serving, barred=self.barred - {shelf.versions[-1]}).loading(shelf)

    def split(self, shelf, shares, shadow):
        yield Choice(shares[0][0], True, self.kept, shares, shadow, self.barred - set(dict(shares)))

    def loading(self, shelf):
        for version in [self.serving] if self.is_pinned else shelf.first_of(self._acceptable(shelf)):
            yield self._replace(serving=version)

    def rolled_back(self, shelf):
        among = [version for version, _ in self.shares[::-1]] if len(self.shares) > 1 else []
        for bad in shelf.first_of(among or [self.serving]):
            for version in shelf.first_of(v for v in among or self._acceptable(shelf) if v < bad):
                yield Choice(version, True, self.kept and version, barred=self.barred | {bad})

    def restarted(self, shelf):
        if self.shares:
            yield self
        else:
            yield from self._replace(serving=self.kept or self.serving, is_pinned=bool(self.kept)).loading(shelf)

    def is_shown_by(self, status):
        shown = (status.serving_version, status.pinned_version, status.pin_is_kept, set(status.rolled_back_versions))
        is_kept = bool(self.kept) and not self.shares
        return (
            shown == (self.serving, self.serving * self.is_pinned, is_kept, self.barred & set(status.versions_on_disk))
            and dict(status.split.shares) == dict(self.shares)
            and status.split.shadow_version == self.shadow
        )

    def _acceptable(self, shelf):
        return [version for version in shelf.versions[::-1] if version not in self.barred]
