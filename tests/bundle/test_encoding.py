"""Row bytes are TorchRec's."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

import coldrow
from coldrow.bundle.documents import crc32c
from coldrow.bundle.encoding import ROW_TYPES, UnencodableRowError, decode, encode, row_bytes, select_columns
from tests.support.bundles import seeded, singles, torchrec_answer, torchrec_collection, weights

EDGE_ROWS = [
    [0.0] * 8,
    [0.5] * 8,
    [0.1] * 8,  # fp16 rounds the bias down,
    [0.3] * 8,  # and up, which makes the scale negative.
    [-7.25] * 8,
    [1e-8, 0, 2e-8, 1e-9, 0, 0, 3e-8, 0],  # The scale is too small for fp16,
    [1e-5, 0, 2e-5, 1e-4, 0, 0, 3e-5, 0],  # or is subnormal.
    [1e-40, 0, 0, 0, 0, 0, 0, 0],
    [-65504, 65504, 0, 1, 2, 3, 4, 5],
    [1000.1, 1000.2, 1000.3, 1000.1, 1000.2, 1000.3, 1000.1, 1000.4],
    [0, 0.5, 1.5, 2.5, 3.5, 4.5, 254.5, 255],  # Ties go to the even code.
    [0, 0.5, 1.5, 2.5, 3.5, 4.5, 14.5, 15],
    [0, 0.5, 1.5, 2.5, 1, 2, 0, 3],
]


def torchrec_bytes(rows, dtype):
    stored = torchrec_collection(coldrow.Table("t", rows, dtype=dtype)).state_dict()["embedding_bags.t.weight"]
    return stored.view(torch.uint8).numpy()[:, : row_bytes(dtype, rows.shape[1])]


@pytest.mark.parametrize("dtype", ROW_TYPES)
def test_bytes_equal_torchrecs(dtype):
    scales = np.logspace(-7, 3, 2000, dtype=np.float32)[:, None]
    for rows in (np.array(EDGE_ROWS, np.float32), weights(2000, 136) * scales, weights(2000, 8) + scales):
        np.testing.assert_array_equal(encode(rows, dtype), torchrec_bytes(rows, dtype))


@seeded(60)
@given(
    st.sampled_from(ROW_TYPES),
    arrays(np.float32, st.tuples(st.just(6), st.sampled_from([8, 24, 40])), elements=st.floats(-6e4, 6e4, width=32)),
)
def test_bytes_equal_torchrecs_for_any_rows(dtype, rows):
    rows = rows + np.float32(0)  # Either of 0 and -0 may count as a row's least value.
    np.testing.assert_array_equal(encode(rows, dtype), torchrec_bytes(rows, dtype))


@pytest.mark.parametrize(
    ("dtype", "expected"),
    [("int8", "882b00bc00112233445566ff"), ("int4", "003c00bc103254f6"), ("int2", "004500bc40d5")],
)
def test_the_rows_of_the_format_page(dtype, expected):
    assert encode(np.array([[-1, 0, 1, 2, 3, 4, 5, 14]]), dtype).tobytes().hex() == expected


@pytest.mark.parametrize("dtype", ROW_TYPES)
def test_decoding_gives_torchrecs_values_for_any_columns(dtype):
    table = coldrow.Table("t", weights(50, 24), dtype=dtype)
    encoded, expected = encode(table.weights, dtype), torchrec_answer(table, singles(range(50)))
    np.testing.assert_array_equal(decode(encoded, dtype), expected)
    for first, count in ((0, 8), (4, 12), (20, 4)):
        part = decode(select_columns(encoded, dtype, first, count), dtype)
        np.testing.assert_array_equal(part, expected[:, first : first + count])


@pytest.mark.parametrize(
    ("dtype", "value"), [("int8", np.nan), ("int8", np.inf), ("int4", -1e5), ("int2", 1e6), ("fp16", 1e5)]
)
def test_a_row_that_the_type_cannot_hold_is_named(dtype, value):
    rows = weights(5, 8)
    rows[3, 2] = value
    with pytest.raises(UnencodableRowError, match="row 3"):
        encode(rows, dtype)


def test_the_checksum_is_crc32c():
    assert crc32c(b"123456789") == 0xE3069283
    data, state = np.random.default_rng(0).bytes(9001), 0xFFFFFFFF
    for byte in data:
        state ^= byte
        for _ in range(8):
            state = state >> 1 ^ (0x82F63B78 if state & 1 else 0)
    assert crc32c(data) == state ^ 0xFFFFFFFF
