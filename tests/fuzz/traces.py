"""Traces as text, Parquet and binary ids, plain or compressed, read to their end."""

import bz2
import datetime
import decimal
import gzip
import io
import lzma

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from coldrow.workload.traces.reader import BINARY_FORMATS, FORMATS, Trace

from . import mutate

TEXTS = [
    "user,item\n1,2 3\n4,\n18446744073709551615,-1\n",
    'Clicks, week 12\n\nwhen;User;Item\n;;(ids)\nx;7.0;"[1, 2]"\n# note\n"a\nb";0x1f;NULL\n',
    "0\t5\t68fd1e64\t00000010\n1\t\t\t12345678\n",
    "# user item\n 1   2\n30  40\n",
    "1.001000000000000000e+03|0.0|\n5|6|\n",
    "5\n6 7\n",
    "5::31\n6::32\n",
    "1 3:1 20:0.5\n0 qid:2 7:1 # note\n",
    'tag,user,310\n#jazz,1,5" disk\n"open,2,3\n',
]
PIECES = [*',;\t| "\n\r#[(-+.0179aex\0\ufeff\xa0−²٣İ', "0x", "e+99", ".0", "nan", "user", "item", '""', ',"', "1,234"]
PIECES += [":", "::", "\x1f"]
COLUMNS = ["1-2", "3-4", "0-1", "2-1", "user=1,item=1", "user=item", "user=²", "user=٣", "user=" + "9" * 5000, "=", ","]
ARRAYS = [
    pa.array([2**64 - 1, None, 5], pa.uint64()),
    pa.array([[1, None, 2], None, []]),
    pa.array([[1, 2], None, [3, 4]], pa.list_(pa.int8(), 2)),
    pa.array([[[1]], [], None]),
    pa.array([1.0, float("nan"), float("inf")]),
    pa.array(np.array([1, 2, 3], np.float16)),
    pa.array(["68fd1e64", None, "00000010"]).dictionary_encode(),
    pa.array([["1", None], [], None], pa.large_list(pa.large_string())),
    pa.array([decimal.Decimal("1.00"), None, decimal.Decimal("2.50")]),
    pa.array([b"1", b"\xff", None]),
    pa.array([b"1", b"\xff", None]).view(pa.string()),
    pa.array([{"a": 1}, None, {"a": 2}]),
    pa.array([datetime.date(2024, 1, 2)] * 3),
    pa.nulls(3),
]


class Traces:
    def __init__(self, scratch):
        self.path = scratch / "trace"
        self.path.touch()
        headers = [["user", "item"], ["item", "user.a"], ["user", "user"], ["a", "a"], ["user", ""]]
        self.parquet = [_parquet([array, ARRAYS[0]], names) for array in ARRAYS for names in headers]

    def __call__(self, pick):
        format, way = (
            pick.choice([*FORMATS[:3], "user=hex", "hex,user=decimal"]) if pick.random() < 0.2 else "auto",
            pick.random(),
        )
        if way < 0.75:
            data = _text(pick).encode(pick.choice([*["utf-8"] * 6, "utf-16", "utf-16-be", "utf-32"]))
        elif way < 0.93:
            data = pick.choice(self.parquet)
            data = bytearray(data)
            for _ in range(pick.randrange(3)):
                mutate.in_place(pick, data)
        else:
            data, format = pick.randbytes(4 * pick.randrange(9)), pick.choice([*BINARY_FORMATS, "auto"])
        if pick.random() < 0.1:
            data = pick.choice([_gzip, _gzip, _gzip, bz2.compress, _xz])(data)
        mutate.overwrite(self.path, mutate.raw(pick, data) if pick.random() < 0.15 else data)

        features, columns = ["user", "item"][: pick.choice([1, 2, 2])], pick.choice(COLUMNS + [""] * 50)
        trace, rows = Trace(self.path, features, format=format, columns=columns), pick.choice([2, 16384, 16384])
        for block in trace.blocks(rows, *pick.choice([(0, 1), (0, 1), (1, 2)])):
            assert list(block) == trace.features and len({len(bags.lengths) for bags in block.values()}) == 1
            for values, lengths in block.values():
                assert values.dtype == np.int64 and 0 < len(lengths) <= rows and lengths.sum() == len(values)


def _text(pick):
    text = pick.choice(TEXTS)
    for _ in mutate.times(pick):
        at = pick.randrange(len(text) + 1)
        text = text[:at] + pick.choice(PIECES) * pick.choice([0, 1, 1, 1, 2, 30]) + text[at + pick.randrange(3) :]
    if pick.random() < 0.002:  # Whatever takes time or memory by the square of the size shows on these.
        at = pick.randrange(len(text) + 1)
        text = text[:at] + pick.choice(PIECES) * 60_000 + pick.choice(PIECES) + text[at:] + "1\n" * 1000
    return text


def _parquet(arrays, names):
    file = io.BytesIO()
    pq.write_table(pa.Table.from_arrays(arrays, names), file, row_group_size=2, compression="none")
    return file.getvalue()


def _gzip(data):
    return gzip.compress(data, 1, mtime=0)


def _xz(data):
    return lzma.compress(data, preset=0)
