import itertools

import numpy as np
import pytest

from coldrow.errors import InvalidArgumentError
from coldrow.protos import coldrow_v1_pb2 as pb
from coldrow.wire.messages import read_inputs
from coldrow.workload.traffic import Requests, Traffic

MODEL = pb.ModelMetadata(
    name="m",
    features=[
        {"name": "user", "id_limit": 10**9, "example_length": 1},
        {"name": "tags", "id_limit": 10, "example_length": 2.5, "weighted": True},
        {"name": "history", "id_limit": 100, "example_length": 9, "max_length": 3},
        {"name": "key", "example_length": 1},
    ],
    dense_inputs=[
        {"name": "x", "dtype": pb.DATA_TYPE_FLOAT16, "shape": [-1, 2, 3]},
        {"name": "n", "dtype": pb.DATA_TYPE_INT32, "shape": [-1]},
    ],
    outputs=[{"name": "default"}],
)


def take(requests, count=10**6):
    return [read_inputs(pb.PredictRequest.FromString(data)) for data in itertools.islice(requests, count)]


def bags(inputs, feature):
    group = next(group for group in inputs.groups if feature in group.names)
    every = np.split(group.values, group.lengths.cumsum()[:-1])
    size = len(every) // len(group.names)
    return [bag.tolist() for bag in every[group.names.index(feature) * size :][:size]]


def test_requests_keep_to_the_metadata():
    requests = take(Requests(MODEL, Traffic(batch=5, shared=("user", "n"), seed=0)), 200)
    tags = [bag for request in requests for bag in bags(request, "tags")]
    assert np.mean([len(bag) for bag in tags]) == pytest.approx(2.5, abs=0.1)
    assert {tag for bag in tags for tag in bag} == set(range(10))
    for request in requests:
        assert {name: (a.shape, a.dtype) for name, a in request.dense.items()} == {
            "x": ((5, 2, 3), np.float16),
            "n": ((1,), np.int32),
        }
        assert len(bags(request, "user")) == 1
        assert [len(bag) for bag in bags(request, "history")] == [3] * 5
        assert [group.names for group in request.groups if group.weights is not None] == [("tags",)]


def test_a_seed_repeats_requests_and_nothing_else_does():
    def sent(traffic, part=0):
        requests = take(Requests(MODEL, traffic, part=part, parts=2), 300)
        return [str(bags(request, "user")) for request in requests]

    assert sent(Traffic(16, seed=1)) == sent(Traffic(16, seed=1))
    assert len({*sent(Traffic(16, seed=1)), *sent(Traffic(16, seed=1), 1), *sent(Traffic(16, seed=2))}) == 900
    assert len({Traffic().seed for _ in range(5)}) > 1


def test_a_trace_is_sent_once_in_order_and_fitted_to_the_model(tmp_path):
    path = tmp_path / "t.csv"
    path.write_text("user,history,key\n" + "".join(f"{row},{'1 2 3 104 ' * (row % 2)}{row},-7\n" for row in range(301)))
    source = Requests(MODEL, Traffic(batch=2, shared=("user",), trace=path))
    requests = take(source)
    assert [bags(request, "user") for request in requests] == [[[row]] for row in range(0, 301, 2)]
    history = [bag for request in requests for bag in bags(request, "history")]
    assert history == [[1, 2, 3] if row % 2 else [row % 100] for row in range(301)]
    assert bags(requests[-1], "key") == [[-7]]
    assert (source.counts.folded_ids, source.counts.cut_bags) == (101, 150)
    assert "no column for 'tags'" in source.notes()[0]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"shared": ("usr",)}, "Did you mean 'user'"),
        ({"bag_lengths": {"history": 4}}, "bags of 0 to 3"),
        ({"batch": 10**8}, "--batch"),
        ({"trace_format": "hex"}, "Give --trace too"),
    ],
)
def test_impossible_traffic_is_refused(options, message):
    with pytest.raises(InvalidArgumentError, match=message):
        Requests(MODEL, Traffic(**options))
