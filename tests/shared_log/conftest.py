import contextlib

import pytest

from tests.support.brokers import NATS_SERVER, NO_NATS, MockKafka, NatsServer


@pytest.fixture
def kafka(tmp_path):
    with contextlib.closing(MockKafka(tmp_path)) as broker:
        yield broker


@pytest.fixture
def nats(tmp_path):
    if not NATS_SERVER:
        pytest.skip(NO_NATS)
    with contextlib.closing(NatsServer(tmp_path)) as broker:
        yield broker


@pytest.fixture(params=["kafka", "nats"])
def broker(request):
    return request.getfixturevalue(request.param)
