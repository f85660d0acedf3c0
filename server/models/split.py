"""How a model's traffic is divided between its versions during a rollout."""

import hashlib
import math
import random
from collections.abc import Mapping
from typing import Self

from ..bundle.documents import Document, Record
from ..errors import InvalidArgumentError
from .kept_choices import KeptChoices


class VersionShare(Record):
    version: int
    percent: float


class Split(Document):
    shares: list[VersionShare]  # Oldest first. They add up to 100.
    shadow: VersionShare | None = None  # It gets copies of requests, and its answers go to no one.
    pin_setting: int | None = None  # The server's, when the split was made. A restart with a new one ends the split.

    @classmethod
    def of(cls, shares: Mapping[int, float], shadow_version: int = 0, shadow_percent: float = 100) -> Self:
        if min(shares, default=1) < 1 or shadow_version < 0:
            raise InvalidArgumentError("Versions count from 1.")
        if not all(0 <= percent <= 100 for percent in (*shares.values(), shadow_percent)):
            raise InvalidArgumentError("A share is a percentage, from 0 to 100.")
        if not math.isclose(total := sum(shares.values()), 100, abs_tol=1e-6):
            raise InvalidArgumentError(f"The shares add up to {total:g} percent. Make them add up to 100.")
        if shares.get(shadow_version):
            raise InvalidArgumentError(f"Version {shadow_version} has a share, so it cannot be the shadow too.")
        return cls(
            shares=[VersionShare(version=v, percent=percent) for v, percent in sorted(shares.items()) if percent],
            shadow=VersionShare(version=shadow_version, percent=shadow_percent) if shadow_version else None,
        )

    @property
    def base(self) -> int:
        """The serving version. The oldest stays the same while a newer one's share grows."""
        return self.shares[0].version

    @property
    def versions(self) -> frozenset[int]:
        return frozenset(share.version for share in (*self.shares, self.shadow) if share)

    def version_for(self, model: str, key: str) -> int:
        """Each key has a fixed place from 0 to 100, so raising the newest version's share only moves keys to it."""
        place = 100 * (_place_of(model, key) if key else random.random())
        for share in self.shares:
            if (place := place - share.percent) < 0:
                break
        return share.version

    def draw_shadow(self) -> int:
        """The version that gets a copy of one request, or 0."""
        return self.shadow.version if self.shadow and 100 * random.random() < self.shadow.percent else 0


def _place_of(model: str, key: str) -> float:
    """It is the same in every worker, server and release."""
    digest = hashlib.sha256(f"{model}\0{key}".encode(errors="surrogatepass")).digest()
    return int.from_bytes(digest[:6], "big") / 2**48


_KEPT = KeptChoices(Split, "splits", "The split", "Mend that, and run the command again.")
read_split, write_split = _KEPT.read, _KEPT.write
