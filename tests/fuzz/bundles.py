"""A bundle's files, changed and mostly given right checksums again: opened, asked and verified."""

import contextlib
import copy
import json
import shutil

import numpy as np

import coldrow
from coldrow import _native
from coldrow.bundle.documents import crc32c
from coldrow.bundle.folder import ModelFolder
from coldrow.bundle.table_file import PAGE_BYTES
from coldrow.kernels.store import RowStore
from coldrow.models.loaded_model import Host
from coldrow.models.loader import Loader
from coldrow.updates.compaction.merged import MergedShard
from tests.formats.stored import RELEASES, TIERED_RELEASES, answers, ask

from . import corpus, mutate
from .requests import LIMITS

# A graph is a program, and may ask for gigabytes. These are small, or more than any host will give.
SIZES_IN_A_GRAPH = [0, 1, -1, -2, 2, 3, 7, 8, 64, 2**62, 2**63 - 1, -(2**63), 2**64]
OPERATORS = ["python.pow", "python.truediv", "python.sym_int", "python.getitem", "python.mod", "aten.sort.default"]
OPERATORS += ["aten.item.default", "aten.unbind.int", "aten.to_sparse.default", "aten._to_copy.default"]


def sealed(content):
    """With the checksum that docs/format.md describes."""
    rest = {key: value for key, value in content.items() if key not in ("format_version", "checksum")}
    checksum = crc32c(json.dumps(rest, sort_keys=True, separators=(",", ":")).encode())
    return json.dumps(content | {"checksum": checksum}).encode()


def words_in(content):
    return sorted({node[key] for node, key in mutate.places_in(content) if type(node[key]) is str})


class Copy:
    """Of one stored version, whose files can be replaced for a moment."""

    def __init__(self, scratch, name, case, release=RELEASES[-1]):
        self.case = case
        self.take(release / "models" / case["model"] / str(case["version"]), scratch / name)

    def take(self, version, path):
        self.path = shutil.copytree(version, path)
        self.files = {path.name: path.read_bytes() for path in sorted(self.path.iterdir())}
        self.manifest = json.loads(self.files["manifest.json"])
        self.words = words_in(self.manifest)
        self.right = self.serve()

    def serve(self, verify=False):
        """As a server does. A new cache each time, as it would answer for a file from what that held before."""
        folder = ModelFolder.at(self.path)
        host = Host(RowStore(1 << 16, "pread"), limits=LIMITS)
        if verify:
            bundle, loader = folder.open(), Loader(host, 0, None, lambda: False, None)
            bundle.verify()
            loader.warm(bundle.name, loader.open(bundle), None)
        with coldrow.Model(folder, None, host) as model:
            return self.ask(model)

    def ask(self, model):
        return ask(model, self.case)

    def vouched(self, name, data):
        """The file, and a manifest that has its new size and checksum."""
        manifest = json.loads(self.files["manifest.json"])
        for node, key in mutate.places_in(manifest):
            if key == "crc32c" and node["file"] == name:
                node.update(size_bytes=len(data), crc32c=crc32c(data))
        return {name: data, "manifest.json": sealed(manifest)}

    @contextlib.contextmanager
    def holding(self, files):
        self._write(files)
        try:
            yield
        finally:
            self._write({name: self.files[name] for name in files})

    def _write(self, files):
        for name, data in files.items():
            mutate.overwrite(self.path / name, data)


class CorpusCopy(Copy):
    def __init__(self, scratch, model):
        bundle, random = ModelFolder.at(model).open(), np.random.default_rng(0)
        self.inputs = corpus.prediction(bundle.manifest, random, 3)
        self.ranking = bundle.manifest.catalog and (*corpus.user(bundle.manifest, random), corpus.item_ids(model.name))
        self.take(bundle.path, scratch / f"corpus-{model.name}")

    def ask(self, model):
        """A graph's first run is in PyTorch, and only its second on the other back ends."""
        got = {f"predict {run}": model.predict(*self.inputs) for run in (1, 2)}
        return got | {f"rank {run}": model.rank(*self.ranking) for run in (1, 2) if self.ranking}


class Bundles:
    def __init__(self, scratch):
        cases = answers(RELEASES[-1])
        self.copies = [Copy(scratch, name, case) for name, case in cases.items() if "update_sequence" not in case]


class OfFormat2(Bundles):
    def __init__(self, scratch):
        self.copies = [CorpusCopy(scratch, model) for model in corpus.MODELS]


class Manifests(Bundles):
    def __call__(self, pick):
        bundle = pick.choice(self.copies)
        content = json.loads(bundle.files["manifest.json"])
        for _ in mutate.times(pick):
            mutate.document(pick, self.part_of(pick, content), bundle.words)
        data = sealed(content)
        with bundle.holding({"manifest.json": mutate.raw(pick, data) if pick.random() < 0.05 else data}):
            bundle.serve(verify=pick.random() < 0.2)

    def part_of(self, pick, content):
        return content


class Manifests2(Manifests, OfFormat2):
    def part_of(self, pick, content):
        """The tables have most of a manifest's values, and the fewest that are new."""
        return pick.choice([content, content.get("dense") or content, *[content.get("catalog") or content] * 2])


class Graphs(Bundles):
    def __init__(self, scratch):
        super().__init__(scratch)
        self.graphs = [
            (bundle, json.loads(bundle.files["dense.json"])) for bundle in self.copies if "dense.json" in bundle.files
        ]
        self.words = sorted({*OPERATORS, "bfloat16", *(word for _, graph in self.graphs for word in words_in(graph))})

    def __call__(self, pick):
        bundle, graph = pick.choice(self.graphs)
        graph = copy.deepcopy(graph)
        for _ in mutate.times(pick):
            mutate.document(pick, self.part_of(pick, graph), self.words, SIZES_IN_A_GRAPH)
        with bundle.holding(bundle.vouched("dense.json", sealed(graph))):
            bundle.serve(verify=pick.random() < 0.1)

    def part_of(self, pick, graph):
        return graph


class Graphs2(Graphs, OfFormat2):
    """With lookups and stages, the proof for merging, the user's side, and lower precisions."""

    def part_of(self, pick, graph):
        """Most changes to a name only break the graph, so half go to the nodes' arguments."""
        nodes = graph.get("nodes") if pick.random() < 0.5 else None
        arguments = [n["args"] for n in nodes if isinstance(n, dict) and "args" in n] if isinstance(nodes, list) else []
        return arguments or graph


class Files(Bundles):
    """Tables, indexes, layouts, deltas' ids and tensors. With a wrong checksum, an answer must still be right."""

    PART = ""  # Of the files' names.

    def __call__(self, pick):
        bundle = pick.choice(self.copies)
        name = pick.choice([name for name in bundle.files if self.PART in name and not name.endswith(".json")])
        data, is_sealed = bundle.files[name], pick.random() < 0.6
        if not is_sealed:
            files = {name: mutate.raw(pick, data)}
        elif data.startswith(b"coldrow\0"):
            files = {name: _with_changed_page(pick, bytearray(data))}
        elif name.endswith(".safetensors") and b"dtype" in data and pick.random() < 0.7:
            files = bundle.vouched(name, _with_changed_tensors(pick, data))
        else:
            files = bundle.vouched(name, mutate.raw(pick, data))
        with bundle.holding(files):
            got = bundle.serve(verify=pick.random() < 0.2)
        for call in () if is_sealed else got:
            assert all(np.array_equal(got[call][name], right) for name, right in bundle.right[call].items())


class Catalogs(Files, OfFormat2):
    """A catalog's records and their indexes."""

    PART = "catalog.0."

    def __init__(self, scratch):
        super().__init__(scratch)
        self.copies = [copy for copy in self.copies if copy.ranking]


class MergedCopy(Copy):
    def serve(self, verify=False):
        """It also reads each shard as the two kinds of merge do."""
        got, bundle = super().serve(verify), ModelFolder.at(self.path).open()
        merged = [MergedShard(bundle, table, shard) for table in bundle.manifest.tables for shard in table.shards]
        runs = {each.shard.file: [edits.rows.tobytes() for edits in each.edits()] for each in merged if each.shard.runs}
        shards = {each.shard.file: [rows.tobytes() for _, rows in each.scan()] for each in merged}
        return got | {"runs": runs, "shards": shards}


class Runs(Files):
    """The rows and the indexes of runs, and the manifest that describes them."""

    PART = ".run-"

    def __init__(self, scratch):
        release = TIERED_RELEASES[-1]
        self.copies = [MergedCopy(scratch, "tiers", answers(release, "tiers.json")["version"], release)]

    def __call__(self, pick):
        if pick.random() < 0.7:
            return super().__call__(pick)
        (bundle,) = self.copies
        content = copy.deepcopy(bundle.manifest)
        runs = pick.choice(pick.choice(content["tables"])["shards"])["runs"]
        for _ in mutate.times(pick):
            mutate.document(pick, runs, bundle.words)
        with bundle.holding({"manifest.json": sealed(content)}):
            return bundle.serve(verify=pick.random() < 0.2)


def _with_changed_page(pick, data):
    number, salt = pick.randrange(len(data) // PAGE_BYTES), int.from_bytes(data[16:20], "little")
    start = number * PAGE_BYTES
    for _ in mutate.times(pick):
        mutate.in_place(pick, data, start, start + (pick.choice([512, PAGE_BYTES]) if number else 56))
    page = np.frombuffer(data, np.uint8, PAGE_BYTES, start).reshape(1, -1)
    _native.seal_blocks(page, salt + number - 1 if number else 0)
    return data


def _with_changed_tensors(pick, data):
    """Another type or shape for the same bytes, an empty array, or any change of the header."""
    end = 8 + int.from_bytes(data[:8], "little")
    header, body = json.loads(data[8:end]), data[end:]
    spec = header[pick.choice(sorted(set(header) - {"__metadata__"}))]
    first, last = spec["data_offsets"]
    if (way := pick.random()) < 0.5:
        spec["dtype"], width = pick.choice([("I64", 8), ("U64", 8), ("F64", 8), ("I32", 4), ("BF16", 2), ("BOOL", 1)])
        spec["shape"] = [*pick.choice([[], [1]]), (last - first) // width]
    elif way < 0.7:
        spec["shape"], body = [0], body[:first] + body[last:]
        for other in (entry for name, entry in header.items() if name != "__metadata__"):
            other["data_offsets"] = [at - (last - first) * (at >= last) for at in other["data_offsets"]]
    else:
        mutate.document(pick, header, words_in(header))
    text = json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text + body
