import itertools
import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
import typer
from typer.testing import CliRunner

import coldrow
from coldrow.cli import compare, loadtest
from coldrow.clients.load.compare import CompareClient
from coldrow.errors import InvalidArgumentError
from coldrow.process import ServerProcess
from coldrow.protos import coldrow_v1_pb2 as pb
from coldrow.workload.rankings import Rankings
from coldrow.workload.traffic import Candidates, Traffic
from tests.support.servers import command

IDS = 10**15 - 7 * np.arange(200)


class Plain(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.seen, self.tags = torch.nn.Embedding(900, 8), torch.nn.EmbeddingBag(300, 8)

    def forward(self, history, tags, offsets, numbers):
        return (self.seen(history).sum(1) * self.tags(tags, offsets)).sum(1) + numbers @ torch.tensor([1.0, -2.0])


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    path, random = tmp_path_factory.mktemp("models") / "plain", np.random.default_rng(0)
    tags = {"tags": (random.integers(300, size=600), np.full(200, 3))}
    catalog = coldrow.Catalog(IDS, tags, {"numbers": random.random((200, 1))}, columns={"numbers": [1]})
    example = (torch.randint(900, (3, 5)), torch.randint(300, (7,)), torch.tensor([0, 2, 5]), torch.rand(3, 2))
    coldrow.export(Plain(), path, example, storage={"seen": "ssd", "tags": "ssd"}, catalog=catalog)
    with ServerProcess(path, cache_size="4MiB", http_port=0) as server:
        yield server


@pytest.fixture(scope="module")
def metadata(server):
    with coldrow.Client(server.target) as client:
        return client.metadata()


def test_the_commands_rank_the_items_of_a_parquet_file(server, tmp_path):
    pq.write_table(pa.table({"price": IDS * 0.5, "item_id": IDS}), tmp_path / "items.parquet")
    app = typer.Typer()
    for module in (loadtest, compare):
        module.register(app)

    def run(command):
        files = ["--items", str(tmp_path / "items.parquet"), "--json", str(tmp_path / "out.json")]
        done = CliRunner().invoke(app, [*command.split(), *files, "--candidates", "9", "--target", server.target])
        assert done.exit_code == 0 and "9 candidates a request" in " ".join(done.output.split()), done
        return json.loads((tmp_path / "out.json").read_text())

    for protocol in ("", f"--http-port {server.http_port}"):
        report = run(f"loadtest --concurrency 2 --duration 0.2 --warm-up 0 --top-k 3 {protocol}")
        assert report["method"] == "rank" and report["steps"][0]["succeeded"] and not report["steps"][0]["errors"]
    outputs = run("compare 1 1 --requests 3")["outputs"]
    assert list(outputs) == ["default"] and outputs["default"]["max_abs_diff"] == 0


@pytest.mark.long
def test_two_versions_with_different_items_are_compared_and_a_split_is_noted(tmp_path):
    model, example = Plain(), (torch.ones(3, 5).long(), torch.arange(7), torch.tensor([0, 2, 5]), torch.rand(3, 2))
    for ids in (np.arange(0, 6), np.arange(3, 10)):
        catalog = coldrow.Catalog(ids, {"tags": (ids, np.ones_like(ids))})
        coldrow.export(model, tmp_path / "m", example, storage={"*": "ssd"}, catalog=catalog)

    def traffic(ids):
        np.save(tmp_path / "ids.npy", ids)
        return Traffic(5, candidates=Candidates(tmp_path / "ids.npy", in_order=True))

    with ServerProcess(tmp_path / "m", cache_size="4MiB") as server, CompareClient(server.target) as client:
        compared = client.compare(1, 2, traffic([0, 3, 9, 4, 5, 0, 1, 2, 8, 9]), 2)
        assert compared.outputs["default"].values == 3 and compared.outputs["default"].max_abs_diff < 1e-5
        assert compared.notes[-1].startswith("5 item(s) are left out")
        with pytest.raises(InvalidArgumentError, match="None of the candidates"):
            client.compare(1, 2, traffic([0, 9, 77]), 1)
        command("models", "split", "m", "1=90", "2=10", "--target", server.target)
        report = command("loadtest", "--rate", 20, "--duration", 0.3, "--warm-up", 0, "--target", server.target)
        assert "version 2 gets 10%" in " ".join(report.stdout.split())


def test_candidates_follow_the_distribution_or_the_log(metadata, tmp_path):
    np.save(tmp_path / "ids.npy", log := np.concatenate([IDS, np.full(1000, IDS[0])]))

    def rankings(part=0, parts=1, **options):
        traffic = Traffic(
            50, bag_lengths={"history": 11}, seed=0, candidates=Candidates(tmp_path / "ids.npy", **options)
        )
        return list(itertools.islice(Rankings(metadata, traffic, part=part, parts=parts).rankings(), 100))

    for zipf in (0, 0.8):
        ids, counts = np.unique([ranking.candidates for ranking in rankings(zipf=zipf)], return_counts=True)
        assert set(ids) <= set(IDS)
        assert counts.max() / 5000 == pytest.approx(1 / (np.arange(1.0, 201) ** -zipf).sum(), abs=0.015)
    first, second = (rankings(part, 2, in_order=True) for part in (0, 1))
    assert np.ravel([(a.candidates, b.candidates) for a, b in zip(first, second, strict=True)]).tolist() == log.tolist()
    assert {name: array.shape for name, array in first[0].user.dense.items()} == {"history": (1, 11), "numbers": (1, 2)}


def test_what_cannot_be_ranked_is_refused(metadata, tmp_path):
    np.save(tmp_path / "floats.npy", np.ones(3))
    np.save(tmp_path / "empty.npy", IDS[:0])
    for model, file, message in (
        (pb.ModelMetadata(), "floats.npy", "has no catalog"),
        (metadata, "floats.npy", "as integers"),
        (metadata, "empty.npy", "no item ids"),
        (metadata, "absent.npy", "cannot be read"),
    ):
        with pytest.raises(InvalidArgumentError, match=message):
            Rankings(model, Traffic(candidates=Candidates(tmp_path / file)))


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("sku,price\n1,2\n", "has the columns 'sku', 'price'"),
        ("item_id,item_id\n1,2\n", "has 2 columns named 'item_id'"),
        ("item_id\n1\n2\nshoe\n", "'shoe' is not an integer id"),
        ("item_id\n1\n2\nab\n", "'ab' is not a decimal id"),
    ],
)
def test_a_file_of_items_is_refused_with_the_flags_that_apply_to_it(text, cause, metadata, tmp_path):
    (tmp_path / "items.csv").write_text(text)
    with pytest.raises(InvalidArgumentError, match=f"{cause}.* with --item-column") as refused:
        Rankings(metadata, Traffic(candidates=Candidates(tmp_path / "items.csv")))
    assert "--trace" not in str(refused.value)
