"""The calls that only read, and what the user's own module says that each must answer."""

import numpy as np

from tests.support.servers import singles

from .models import (
    ITEMS,
    PRUNED,
    PRUNED_IDS,
    ROWS,
    VIRTUAL,
    module_with,
    random_samples,
    random_user,
    wide_ids,
)

_TOLERANCE = 2e-5


def _difference(what, found, expected):
    if found.shape != expected.shape:
        return f"{what} have the shape {found.shape}, and not {expected.shape}"
    wrong = np.unique(np.nonzero(~np.isclose(found, expected, rtol=0, atol=_TOLERANCE))[0])
    first = [array[wrong[:1]].ravel()[:3] for array in (found, expected)]
    return len(wrong) and f"{what} {wrong[:9]} are wrong: the first begins {first[0]} instead of {first[1]}"


class Predict:
    counted = "scores checked"

    def __init__(self, model, random):
        self._kind = model.kind
        self._samples = random_samples(model.kind, random, random.choice([1, 2, 24]))

    def ask(self, client, **options):
        return client.predict(*self._kind.request(self._samples), **options)

    def size(self, answer):
        return len(self._samples)

    def fault_in(self, answer, layout, contents):
        expected = module_with(self._kind, layout, contents.rows).scores(self._samples, layout).numpy()
        return _difference("the scores", answer["default"], expected)


class Rank:
    counted = "scores checked"

    def __init__(self, model, random, whole=False):
        self._kind, self._user = model.kind, random_user(model.kind, random)
        self._slots = list(range(ITEMS)) if whole else random.integers(ITEMS, size=random.choice([1, 3, 40])).tolist()
        self._top_k = None if whole or random.random() < 0.5 else 5

    def ask(self, client, **options):
        dense, sparse = self._kind.request([self._user])
        return client.rank(dense, sparse, wide_ids(self._slots), self._top_k, unknown="skip", **options)

    def size(self, answer):
        return len(answer["candidates"])

    def fault_in(self, answer, layout, contents):
        known = [slot for slot in self._slots if slot in contents.items]
        unknown = [slot for slot in self._slots if slot not in contents.items]
        if answer["unknown_candidates"].tolist() != wide_ids(unknown).tolist():
            return f"the unknown candidates should be those of the slots {unknown}"
        module, ids = module_with(self._kind, layout, contents.rows), wide_ids(known).tolist()
        samples = [self._user | contents.items[slot] for slot in known]
        scores = module.scores(samples, layout).numpy() if known else np.empty(0)
        returned, score_of = answer["candidates"].tolist(), dict(zip(ids, scores, strict=True))
        if not (set(returned) <= set(ids) if self._top_k else returned == ids):
            return "the candidates are wrong"
        best = np.sort(scores)[::-1][: self._top_k] if self._top_k else scores
        own = np.array([score_of[item] for item in returned])
        return _difference("the scores", answer["default"], own) or _difference("the best", answer["default"], best)


class Lookup:
    counted = "rows checked"

    def __init__(self, model, random, whole=False):
        self._embeddings = model.embeddings
        sizes = {table: PRUNED_IDS if table == PRUNED else ROWS for table in model.kind.TABLES}
        self._slots = {table: np.arange(n) if whole else random.integers(n, size=16) for table, n in sizes.items()}
        if whole:  # A request's features have one batch size.
            self._slots = {table: np.resize(slots, max(sizes.values())) for table, slots in self._slots.items()}

    def ask(self, client, **options):
        ids = {table: wide_ids(slots) if table == VIRTUAL else slots for table, slots in self._slots.items()}
        return client.lookup({self._embeddings[table].feature: singles(ids[table]) for table in ids}, **options)

    def size(self, answer):
        return sum(len(np.unique(slots)) for slots in self._slots.values())

    def fault_in(self, answer, layout, contents):
        for table, slots in self._slots.items():
            rows = layout.id_map[slots] if table == PRUNED else slots
            expected = contents.rows[table][rows] * (rows >= 0)[:, None]
            if fault := _difference(f"in {table}, the rows", answer[self._embeddings[table].name], expected):
                return fault
        return None


class ReadSnapshot:
    """It reads a snapshot's folder, and calls no server."""

    counted = "rows checked"

    def size(self, snapshot):
        return ROWS * len(snapshot.tables)

    def fault_in(self, snapshot, layout, contents):
        assert snapshot.tables.keys() == contents.rows.keys()
        for name, table in snapshot.tables.items():
            rows = table.narrow(0, 0, table.shape[0]).numpy()
            if name == VIRTUAL:
                slot_of = {key: slot for slot, key in enumerate(wide_ids(range(ROWS)).tolist())}
                stored, rows = rows, np.zeros_like(contents.rows[name])
                rows[[slot_of[key] for key in np.asarray(table.ids).tolist()]] = stored
            if fault := _difference(f"in {name}, the rows", rows, contents.rows[name]):
                return fault
        return None
