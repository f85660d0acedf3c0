import bz2
import gzip
import io
import json
import lzma
import random
import subprocess
import sys
import tracemalloc

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from coldrow.errors import InvalidArgumentError
from coldrow.workload.traces import reader
from coldrow.workload.traces.reader import BINARY_FORMATS, Trace
from tests.support.servers import command

FEATURES = ["user", "item_id"]
HOURS_AND_SITES = {"hour": [[25030100], [25030101]], "site": [[0x9C1E77AB], [0x0D4F21C8]]}
NUMBERS_AS_NAMES = "clicked,bought,310,470\n0,0,1,8\n1,0,2,9\n"


def read(path, features=FEATURES, rows=7, part=0, parts=1, **options):
    """Each feature's bags, with the ids unsigned."""
    bags = {}
    for block in Trace(path, features, **options).blocks(rows, part, parts):
        for feature, (values, lengths) in block.items():
            assert values.dtype == np.int64
            bags.setdefault(feature, []).extend(b.tolist() for b in np.split(values.view("u8"), lengths.cumsum()[:-1]))
    return bags


def saved_by_numpy():
    np.save(file := io.BytesIO(), np.arange(5))
    return file.getvalue()


@pytest.fixture
def saved(tmp_path):
    def save(content):
        (tmp_path / "trace").write_bytes(content.encode() if isinstance(content, str) else content)
        return tmp_path / "trace"

    return save


@pytest.mark.parametrize("seed", range(150))
def test_any_mix_of_habits_gives_the_same_ids(saved, seed):
    pick = random.Random(seed)
    users = [[pick.getrandbits(pick.choice([4, 32, 64]))] for _ in range(30)]
    items = [[pick.getrandbits(64) for _ in range(pick.randrange(4))] for _ in users]
    separator, inner = pick.sample(",;\t|", 2)
    spell = pick.choice([str, hex, "{:016x}".format, "{:016X}".format, lambda n: str(n - 2**64 * (n >> 63))])
    join = pick.choice([" ".join, inner.join, lambda words: f'"[{", ".join(words)}]"'])
    lines = [
        separator.join([spell(user), join(map(spell, bag)) or pick.choice(["", "NULL", "NaN", " "])])
        for (user,), bag in zip(users, items, strict=True)
    ]
    for _ in range(pick.randrange(3)):
        lines.insert(pick.randrange(len(lines)), pick.choice(["", separator, "# a comment"]))
    if pick.random() < 0.7:
        header = separator.join(pick.choice([FEATURES, ["USER", " Item ID "], ['"user"', '"item_id"']]))
        lines = [*pick.choice([[], ["Clicks by user, week 12", ""], [f"sep={separator}"]]), header, *lines]
    text = pick.choice(["\n", "\r\n", "\r"]).join(lines) + pick.choice(["", "\n"])
    data = text.encode(pick.choice(["utf-8", "utf-8-sig", "utf-16", "utf-16-be"]))
    path = saved(pick.choice([bytes, gzip.compress, lzma.compress, lambda raw: bz2.compress(raw, 1)])(data))
    assert read(path) == {"user": users, "item_id": items}


@pytest.mark.parametrize(
    ("text", "options", "expected"),
    [
        ("5\n6\n", {"features": ["f"]}, {"f": [[5], [6]]}),
        ("key\n5\n6\n", {"features": ["f"]}, {"f": [[5], [6]]}),
        ("1 2 3\n4\n", {"features": ["f"]}, {"f": [[1, 2, 3], [4]]}),
        ("user\n1 2\n3 4\n", {}, {"user": [[1, 2], [3, 4]]}),
        ("# user item_id\n 1   2\n30  40\n", {}, {"user": [[1], [30]], "item_id": [[2], [40]]}),
        ("item_id,when,user\n7.0,2024-01-02,1\n,x,2\n", {}, {"user": [[1], [2]], "item_id": [[7], []]}),
        ("user,item_id\n1\nuser,item_id\n2,3,\n", {}, {"user": [[1], [2]], "item_id": [[], [3]]}),
        ('user,note\n1,"a\nb"\n2,c\n', {}, {"user": [[1], [2]]}),
        ("Clicks,,\n1,2,\n", {}, {"user": [[1]], "item_id": [[2]]}),
        ("user,price\n,(EUR)\n1,2.5\n", {}, {"user": [[1]]}),
        ("1.001000000000000000e+03 0.000000000000000000e+00\n", {}, {"user": [[1001]], "item_id": [[0]]}),
        ("a,b\n1,2\n", {"columns": "user=B,item_id=1"}, {"user": [[2]], "item_id": [[1]]}),
        ("C1,C2\nff,10\n", {"features": ["C1", "C2"], "format": "hex"}, {"C1": [[255]], "C2": [[16]]}),
        ('user\n"1,234"\n', {"format": "decimal"}, {"user": [[1, 234]]}),
        ("hour,site\n25030100,9c1e77ab\n25030101,0d4f21c8\n", {"features": ["hour", "site"]}, HOURS_AND_SITES),
        ("10000001,68fd1e64\n", {}, {"user": [[10000001]], "item_id": [[0x68FD1E64]]}),
        ("00000010,68fd1e64\n", {"format": "user=decimal"}, {"user": [[10]], "item_id": [[0x68FD1E64]]}),
        ("00000010,5\n", {}, {"user": [[10]], "item_id": [[5]]}),
        ("10,ff\n", {"format": "HEX, user=decimal"}, {"user": [[10]], "item_id": [[255]]}),
        ("10,ff\n", {"format": "item_id=hex"}, {"user": [[10]], "item_id": [[255]]}),
        ("tag,item\n#jazz,11\nfolk,12\n#soul,13\n", {"features": ["item"]}, {"item": [[11], [12], [13]]}),
        ("#jazz,11\n# a, b\n#note\nfolk,12\n", {"columns": "user=2"}, {"user": [[11], [12]]}),
        ("user,item_id\n#1,2\n3,4\n", {}, {"user": [[3]], "item_id": [[4]]}),
        (NUMBERS_AS_NAMES, {"columns": "user=3,item_id=4"}, {"user": [[1], [2]], "item_id": [[8], [9]]}),
        (NUMBERS_AS_NAMES, {"columns": "user=310,item_id=bought"}, {"user": [[1], [2]], "item_id": [[0], [0]]}),
        (NUMBERS_AS_NAMES, {"features": ["clicked", "470"]}, {"clicked": [[0], [1]], "470": [[8], [9]]}),
        ("ad,1,2\nweb,3,4\n", {"columns": "2-3"}, {"user": [[1], [3]], "item_id": [[2], [4]]}),
        ("inf,5,68fd1e64\n1,6,12345678\n", {"columns": "user=2"}, {"user": [[5], [6]]}),
        ("user\n1\x1f2\n", {}, {"user": [[1, 2]]}),
        ("[0, 41]\n[1]\n", {"columns": "user=1"}, {"user": [[0, 41], [1]]}),
        ("5::31::4::1700000000\n6::32::3.5::1\n", {"columns": "1-2"}, {"user": [[5], [6]], "item_id": [[31], [32]]}),
        ("1 3:1 20:1\n", {"features": ["f"]}, {"f": [[3, 20]]}),
        ("+1 qid:9 3:1 20:0.5 # a\n-1\n0 7:1e-3\n", {"columns": "user=2"}, {"user": [[3, 20], [], [7]]}),
        ('user,note\n1,5" disk\n2,x\n3,7" disk\n', {}, {"user": [[1], [2], [3]]}),
        ('note\tuser\n"Weird\t1\nx\t2\n12"\t3\n"y\t4\n', {}, {"user": [[1], [2], [3], [4]]}),
        ('a,user,b\n"x,1,"y\n"z, ""w""",2,v\n', {}, {"user": [[1], [2]]}),
        ('user,item_id\n1,"[1 2\n 3]"\n', {}, {"user": [[1]], "item_id": [[1, 2, 3]]}),
        ("1\t\n2\t\n", {}, {"user": [[1], [2]], "item_id": [[], []]}),
        ("1\t5\t\n2\t6\t\n", {"columns": "user=1,item_id=3"}, {"user": [[1], [2]], "item_id": [[], []]}),
        ("```csv\nuser,note\n1,a\0\n```\n", {}, {"user": [[1]]}),
        (
            "0\t5\t68fd1e64\t00000010\n1\t\t\t12345678\n",  # This is Criteo's format.
            {"columns": "3-4"},
            {"user": [[0x68FD1E64], []], "item_id": [[0x10], [0x12345678]]},
        ),
    ],
)
def test_text_formats(saved, text, options, expected):
    assert read(saved(text), **options) == expected


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        ("user\n1\n1.23457E+18\n", {}, "line 3, column 'user'.*float.*plain integers"),
        ("user\n9007199254740993.0\n", {}, "line 2.*float"),
        ("user\n1\n1.23457E+11\n", {}, "line 3.*float"),
        ("user\n1\n#REF!\n", {}, "line 3.*not an integer"),
        ("user\n1.000\n", {}, "line 2.*float"),
        ('user,item_id\n1,"12,345"\n', {}, "line 2, column 'item_id'.*one number or several"),
        ("user\n1\n2\nff\n", {}, "line 4.*--trace-format user=hex"),
        (f"user\n{2**64}\n", {}, "line 2.*64 bits"),
        ("user\n1\nalice\n", {}, "line 3.*'alice' is not an integer"),
        ("user,item_id\n1,2\n1,2,3\n", {}, "line 3 has 3 cells.*quotes"),
        ('user,item_id\n1,"2\n3,4\n', {}, "line 2 opens a quote"),
        ("1,2;3,4\n5,6;7,8\n", {}, "line 1: either ',' or ';'.*header"),
        ("1,2,3\n", {}, "3 column.*--trace-columns user=1"),
        ("a,b\n1,2\n", {}, "columns 'a', 'b'.*--trace-columns"),
        ("user,user\n1,2\n", {}, "2 columns named"),
        ("1,2\n", {"columns": "usr=1"}, "Did you mean 'user'"),
        ("1,2\n", {"columns": "user=3"}, "no column '3'"),
        ("1,2\n", {"columns": "user=" + "9" * 5000}, "no column '999"),
        ("1,2\n", {"columns": "1-3"}, "3 columns, but the model has 2"),
        ("1,2\n", {"format": "csv"}, "none of 'auto'"),
        ("1,2\n", {"format": "usr=hex"}, "--trace-format names 'usr'.*Did you mean 'user'"),
        ("1,2\n", {"format": "user=int64le"}, "none of 'auto', 'decimal', 'hex'[.]"),
        ("1,2\n", {"columns": "user"}, "takes FEATURE=COLUMN"),
        ("0 41 17 93\n1 58\n2 12 77\n", {"columns": "user=1"}, "line 1: rows differ in length.*header"),
        ('user,note\n1,"a\nb\n', {}, "line 2 opens a quote that is never closed"),
        ("user\n68fd1e64\nunknown\n", {}, "line 3.*'unknown' is not an integer"),
        ("user\n12:30\n", {}, "line 2.*not an integer"),
        ("1234\n5678\n12345\n", {"format": "int64le"}, "is text, not int64le"),
        (saved_by_numpy(), {"format": "int64le", "columns": "user=1"}, "numpy file.*tofile"),
        ("", {}, "no rows"),
        ("user,item_id\n", {}, "no rows"),
        (np.arange(1, 9, dtype=">i4").tobytes(), {}, "--trace-format.*int32be: 1, 2, 3"),
        (bytes(9), {"format": "int64le", "columns": "user=1"}, "middle of an int64"),
        (gzip.compress(b"1,2\n" * 9999, mtime=0)[:-20], {}, "cut short"),
        (b"PAR1 and no more", {}, "Parquet"),
        (b"PK\3\4", {}, "workbook"),
    ],
)
def test_unclear_input_is_refused_with_its_place_and_a_fix(saved, content, options, message):
    with pytest.raises(InvalidArgumentError, match=message):
        read(saved(content), **options)


@pytest.mark.parametrize("format", BINARY_FORMATS)
def test_binary_ids_are_shared_between_readers(saved, format):
    limits = np.iinfo(BINARY_FORMATS[format])
    ids = np.random.default_rng(0).integers(limits.min, limits.max, 40)
    path = saved(lzma.compress(ids.astype(BINARY_FORMATS[format]).tobytes()))
    for part in range(2):
        expected = ids.view("u8").reshape(4, 10)[part::2].reshape(-1, 1).tolist()
        assert read(path, ["f"], 10, part, 2, format=format) == {"f": expected}


@pytest.mark.parametrize(
    ("column", "expected"),
    [
        (pa.array([2**64 - 1, None, 2**53 + 1], pa.uint64()), [[2**64 - 1], [], [2**53 + 1]]),
        (pa.array([[2**53 + 1, None, 2], None, [3]]), [[2**53 + 1, 2], [], [3]]),
        (pa.array([1.0, float("nan"), 3.0]), [[1], [], [3]]),
        (pa.array(["68fd1e64", None, "00000010"]).dictionary_encode(), [[0x68FD1E64], [], [16]]),
        (pa.array([["1", "234"], [], None]), [[1, 234], [], []]),
    ],
)
def test_parquet_types(tmp_path, column, expected):
    pq.write_table(pa.table({"label": [0.5] * 3, "User": column}), tmp_path / "t", row_group_size=2)
    assert read(tmp_path / "t", rows=2) == {"user": expected}
    assert read(tmp_path / "t", rows=2, part=1, parts=2) == {"user": expected[2:]}


@pytest.mark.parametrize(("column", "message"), [([1.0, 2.0**60], "row 2.*lost digits"), ([True], "holds bool")])
def test_parquet_that_holds_no_ids_is_refused(tmp_path, column, message):
    pq.write_table(pa.table({"user": column}), tmp_path / "t")
    with pytest.raises(InvalidArgumentError, match=message):
        read(tmp_path / "t")


def test_parquet_with_a_name_twice_is_refused(tmp_path):
    pq.write_table(pa.Table.from_arrays([[1], [2]], ["a", "a"]), tmp_path / "t")
    with pytest.raises(InvalidArgumentError, match="several columns named 'a'"):
        read(tmp_path / "t", columns="user=1")


def test_long_rows_make_short_blocks(saved, monkeypatch):
    monkeypatch.setattr("coldrow.workload.traces.text._MAX_LINE", 1000)
    path = saved("user\n" + "".join(f"{row} " * 100 + "\n" for row in range(1000, 1030)))
    assert {len(block["user"].lengths) for block in Trace(path, FEATURES).blocks()} == {3}
    assert read(path) == {"user": [[row] * 100 for row in range(1000, 1030)]}


def test_memory_does_not_follow_the_size_of_the_file(saved):
    trace = Trace(saved("user,note\n" + f"1,{'x' * 500}\n" * 30_000), FEATURES)
    tracemalloc.start()
    rows = sum(len(block["user"].lengths) for block in trace.blocks(100))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert rows == 30_000
    assert peak < trace.path.stat().st_size / 5


def test_avazus_format(saved):
    pick, rows = random.Random(0), range(3000)
    columns = {
        "id": [10**19 + pick.getrandbits(62) for _ in rows],
        "click": [pick.randrange(2) for _ in rows],
        "hour": [14102100 + row // 200 for row in rows],
        "site_id": [pick.choice([0x12345678, 0x1E500000, 0x000001E5, 0x1FBE01FE]) for _ in rows],
        "device_ip": [0x28905E12, 0x07112233, *(pick.getrandbits(32) for _ in rows[2:])],
        "C20": [pick.choice([-1, 100084]) for _ in rows],
    }
    texts = [[f"{n:08x}" if "_" in name else str(n) for n in numbers] for name, numbers in columns.items()]
    path = saved(gzip.compress("\n".join(map(",".join, [columns, *zip(*texts, strict=True)])).encode()))
    assert read(path, list(columns), 500) == {name: [[n % 2**64] for n in numbers] for name, numbers in columns.items()}


def test_criteos_format(saved):
    pick, names = random.Random(0), [f"cat_{n}" for n in range(26)]
    bags = [[[pick.getrandbits(32)] * (pick.random() < 0.7) for _ in names] for _ in range(1500)]
    counts = [[pick.choice(["", "-1", "0", "1382"]) for _ in range(13)] for _ in bags]
    cells = [
        ["0", *counted, *("".join(map("{:08x}".format, b)) for b in row)]
        for counted, row in zip(counts, bags, strict=True)
    ]
    found = read(saved("".join("\t".join(row) + "\n" for row in cells)), names, 400, columns="15-40")
    assert found == {name: [row[at] for row in bags] for at, name in enumerate(names)}


@pytest.mark.parametrize("seed", range(60))
def test_a_column_is_read_alike_whatever_is_beside_it(saved, seed):
    pick = random.Random(seed)
    users, separator = [pick.randrange(10**7, 10**8) for _ in range(20)], pick.choice([",", ";", "\t", "|", "::"])
    others = pick.sample(["#tag", '5" disk', '"open', f'"a{separator}b"', "9c1e77ab", "", "1.5", "é", "NULL"], 3)
    rows = [("before", "user", "after"), *((pick.choice(others), str(n), pick.choice(others)) for n in users)]
    if '"open' in others:  # With a later quote at a cell's end, that would be a quoted cell.
        rows = [[cell.strip('"').replace(separator, "") if cell.endswith('"') else cell for cell in r] for r in rows]
    found = read(saved("\n".join(map(separator.join, rows))), ["user"])
    assert found == {"user": [[user] for user in users]}


def test_the_command_shows_what_was_understood(saved):
    path = saved(f"ID,site,[b]\x1b,n\n{2**64 - 2},9c1e77ab,-1 2,00000010\n7,,3,00000011\n")
    flags = ["--features", "id,site,bag,n,absent", "--trace-columns", "id=id,site=2,bag=3,n=n"]
    shown = json.loads(command("trace", path, *flags, "--json").stdout)
    assert shown["samples"] == 2
    assert {
        name: [feature[key] for key in ("column", "base", "ids", "first_ids")]
        for name, feature in shown["features"].items()
    } == {
        "id": ["ID", 10, 2, [2**64 - 2, 7]],
        "site": ["site", 16, 1, [0x9C1E77AB]],
        "bag": ["[b]\x1b", 10, 3, [-1, 2, 3]],
        "n": ["n", 16, 2, [16, 17]],
    }
    text = command("trace", path, *flags, PYTHONIOENCODING="ascii").stdout
    assert all(
        part in text for part in ("2 sample(s)", "0x9c1e77ab", r"[b]\x1b", "n=decimal", "no column for 'absent'")
    )


def test_only_the_whole_summary_reads_past_the_start(saved, monkeypatch):
    monkeypatch.setattr(reader, "_PREVIEW_IDS", 100)
    trace = Trace(saved("5\n" * 20_000), ["f"])
    start, whole = trace.summarize(), trace.summarize(whole=True)
    assert (start.complete, whole.complete, whole.samples, whole.features["f"].column) == (False, True, 20_000, 1)
    assert f"its first {start.samples:,} samples" in str(start) and start.samples < whole.samples


def test_a_server_that_plans_does_not_load_pyarrow():
    code = "import sys, coldrow.planner.serving; sys.exit('pyarrow' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
