"""Each bound of a setting or a flag, at its value and one past it."""

import pytest

import coldrow
from coldrow.config.log_address import LogAddress
from coldrow.config.settings import Settings, gather_settings
from coldrow.workload.ids import IdSampler

_BOUNDS = {"minimum": (0, -1), "maximum": (0, 1), "exclusiveMinimum": (1, 0), "exclusiveMaximum": (-1, 0)}
_BOUNDS |= dict(zip(("ge", "le", "gt", "lt"), _BOUNDS.values(), strict=True))  # After a validator, pydantic has these.


def bounds():
    for name, schema in Settings.model_json_schema()["properties"].items():
        for part in schema.get("anyOf", [schema]):
            for key in part.keys() & _BOUNDS:
                unit = 1 if part["type"] == "integer" else 0.01
                yield name, *(round(part[key] + unit * step, 2) for step in _BOUNDS[key])


def test_each_bound_of_a_setting():
    places = {"shard": {"shard_servers": "a:1", "replica": "0"}, "replica": {"replicas": "a:1", "state_dir": "s"}}
    found = sorted(bounds())
    assert {("workers", 256, 257), ("max_queue", 10_000, 10_001), ("update_index_size", 2**35, 2**35 + 1)} <= {*found}
    for name, last, past in found:
        flags = {"path": "models"} | places.get(name, {})
        assert getattr(gather_settings(flags | {name: str(last)}, {}, None), name) == last
        with pytest.raises(coldrow.InvalidArgumentError, match=f"--{name.replace('_', '-')} is .*(than|not a size)"):
            gather_settings(flags | {name: str(past)}, {}, None)


@pytest.mark.parametrize(("last", "past"), [(4096, 4095), (8 << 20, (8 << 20) + 1)])
def test_the_size_of_a_shared_logs_messages(last, past):
    assert LogAddress.parse(f"nats://localhost:4222/s?message_bytes={last}").message_bytes == last
    with pytest.raises(coldrow.InvalidArgumentError, match="from 4KiB to 8MiB"):
        LogAddress.parse(f"nats://localhost:4222/s?message_bytes={past}")


def test_the_zipf_exponent():
    IdSampler([1000], 10)
    with pytest.raises(coldrow.InvalidArgumentError, match=r"Give 0 \(uniform\) to 10"):
        IdSampler([1000], 10.01)
