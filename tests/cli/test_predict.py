"""`coldrow predict` and `coldrow score`."""

import json
import shlex
import signal
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
import typer

import coldrow
from coldrow.cli import predict
from coldrow.process import ServerProcess
from tests.catalog.shop import World
from tests.support import plain
from tests.support.http import as_json
from tests.support.reference import assert_close
from tests.support.servers import Gate, command, eventually, export_rows, metrics, rows_of, singles, status_of
from tests.support.tables import plain_table, table_of


@pytest.fixture
def run(capsys, monkeypatch, tmp_path):
    """Runs a command line in this process and in the test's folder, and returns what it has printed."""
    predict.register(app := typer.Typer())
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(signal, "signal", lambda *_: None)

    def run(line):
        typer.main.get_command(app)(shlex.split(line), standalone_mode=False)
        return capsys.readouterr().out

    return run


@pytest.fixture(params=["local", "served"])
def at(request, server, models):
    is_local = request.param == "local"
    return lambda name: f"--local {models / name}" if is_local else f"--target {server.target} --model {name}"


def test_predict_answers_as_the_model_does(run, at, dlrm, tmp_path):
    batch = dlrm.batch(3)
    (tmp_path / "request.json").write_text(json.dumps(as_json(*batch), default=np.ndarray.tolist), "utf-8-sig")
    answer = json.loads(run(f"predict request.json {at('dlrm')}"))
    assert_close(np.array(answer.pop("outputs")["default"]), dlrm.expected(*batch))
    assert answer == {"model": "dlrm", "version": 1, "update_sequence": 0}
    rows = json.loads(run(f"""predict '{{"sparse": {{"item": [7]}}}}' {at("items")}"""))["outputs"]["item"]
    np.testing.assert_array_equal(np.float32(rows), rows_of(1)[7:8])


def test_a_plain_models_ids_belong_under_dense(run, plain_version):
    with pytest.raises(coldrow.InvalidArgumentError, match=r"'history' is a tensor .* under `dense`"):
        run(f"""predict '{{"sparse": {{"history": [1]}}}}' --local {plain_version}""")


def test_a_sample_is_a_request_that_the_model_takes(run, at, plain_version):
    for where in (at("dlrm"), at("sums"), at("items"), f"--local {plain_version}"):
        outputs = json.loads(run(f"predict '{run(f'predict --sample {where}')}' {where}"))["outputs"]
        assert {len(output) for output in outputs.values()} == {2}


@pytest.mark.long
def test_a_sample_of_a_ranking(run, tmp_path):
    (world := World(20)).export(tmp_path / "shop")
    ids = list(world.items)[:3]
    sample = run(f"predict --sample --candidates={','.join(map(str, ids))} --local shop")
    assert json.loads(run(f"predict '{sample}' --local shop"))["outputs"]["candidates"] == ids


def test_score_keeps_the_rows_and_their_order(run, at, dlrm, tmp_path):
    dense, sparse = dlrm.batch(50)
    table = table_of(dense, sparse).drop_columns("dense").rename_columns(["USER", "product", "genre"])
    for number, column in enumerate(dense.T):
        table = table.append_column(f"I{number}", pa.array(column))
    table = table.append_column("impression", pa.array(range(50)))  # `I*` does not mean it.
    table = table.append_column("key", pa.array([f"k{row}" for row in range(50)]))
    for day, rows in enumerate((table[:30], table[:0], table[30:])):
        (tmp_path / f"rows/day={day}").mkdir(parents=True)
        pq.write_table(rows, tmp_path / f"rows/day={day}/part.parquet", row_group_size=17)
    (tmp_path / "rows/_SUCCESS").touch()
    line = f"score rows -o out.parquet --columns 'dense=I*' --columns item=product --batch 7 {at('dlrm')}"
    assert "50 rows, scored by dlrm version 1" in run(line)
    written = pq.read_table(tmp_path / "out.parquet")
    assert written.select(table.column_names).equals(table) and written["day"].to_pylist() == [0] * 30 + [2] * 20
    assert_close(written["default"].to_numpy(), dlrm.expected(dense, sparse)[:, 0])
    assert written.schema.metadata[b"coldrow.version"] == b"1"
    run(f"{line} --keep key --outputs ctr=default")
    assert pq.read_schema(tmp_path / "out.parquet").names == ["key", "ctr"]


def test_score_writes_vectors_and_counts_nan(run, at, tmp_path):
    columns = {"dense": [[np.nan, 0, 0], [1, 2, 3]], "clicks": [1, 2], "clicks.weights": [1, 1], "page": [5, 6]}
    pq.write_table(pa.table(columns | {"item": [[7], None]}), tmp_path / "in.parquet")
    assert "1 of the scores are NaN" in run(f"score in.parquet -o out.parquet {at('sums')}")
    assert_close(np.array(pq.read_table("out.parquet")["vector"].to_pylist()), rows_of(3)[1:3] + rows_of(4)[5:7])
    run(f"score in.parquet -o out.parquet --keep '' {at('items')}")
    assert pq.read_table("out.parquet").to_pydict() == {"item": [rows_of(1)[7].tolist(), [0] * 16]}


def test_score_reads_and_keeps_the_fields_of_structs(run, server):
    clicks = [[{"id": 1, "weights": 0.5}, {"id": 2, "weights": 2}], None, [{"id": 3, "weights": 1}]]
    about = [{"key": key, "page": {"id": 5 + row}} for row, key in enumerate("ab")] + [None]
    pq.write_table(pa.table({"n": [{"a": 1, "b": 2, "c": 4}] * 3, "clicks": clicks, "about": about}), "in.parquet")
    line = "score in.parquet -o out.parquet --columns 'dense=n.*' --columns clicks=clicks.id --batch 2"
    line += f" --columns page=about.page.id --target {server.target} --model sums"
    run(line)
    written, ids, pages = pq.read_table("out.parquet"), rows_of(3), rows_of(4)
    assert written.select(range(3)).equals(pq.read_table("in.parquet")) and written.num_columns == 5
    expected = np.array([ids[1] / 2 + 2 * ids[2] + pages[5], pages[6], ids[3]])
    assert_close(np.array(written["vector"].to_pylist()), expected)
    run(f"{line} --keep about.key,clicks.id")
    kept = pq.read_table("out.parquet").select(range(2)).to_pydict()
    assert kept == {"about.key": ["a", "b", None], "clicks.id": [[1, 2], None, [3]]}


@pytest.mark.parametrize("places", [["New York", "a/b"], ["007", "x"], ["US", None], [3, None]])
def test_score_keeps_a_partitions_values(run, server, places):
    pq.write_to_dataset(pa.table({"item": [0, 1], "key": [0, 1], "place": places}), "rows", partition_cols=["place"])
    run(f"score rows -o out.parquet --keep key,place --target {server.target} --model items")
    assert pq.read_table("out.parquet").sort_by("key")["place"].to_pylist() == places


def test_score_pads_no_history(run, plain_version):
    batches = [plain.batch(samples, length, seed=length) for samples, length in ((3, 5), (2, 1), (4, 7), (1, 5))]
    keys = pa.array(list("abcdefghij"), pa.string_view())  # As Polars has its strings.
    pq.write_table(pa.concat_tables([plain_table(*b) for b in batches]).append_column("key", keys), "in.parquet")
    run(f"score in.parquet -o out.parquet --local {plain_version}")
    expected = torch.cat([plain.ranker()(*batch) for batch in batches]).detach().numpy()
    assert_close(pq.read_table("out.parquet")["default"].to_numpy(), expected)


@pytest.mark.long
def test_score_writes_one_of_a_models_nested_outputs(run):
    class Nested(torch.nn.Module):
        def forward(self, dense, embeddings):
            return {"heads": {"click": embeddings["item"].sum(1), "buy": dense.sum(1)}}

    table = coldrow.Table("item", rows_of(1), dtype="fp32")
    coldrow.export_tables("nested", [table], dense=Nested(), example_dense=np.ones((2, 1), np.float32))
    pq.write_table(pa.table({"dense": [1.0, 5.0], "item": [0, 1]}), "in.parquet")
    run("score in.parquet -o out.parquet --local nested --keep '' --outputs buy=heads.buy")
    assert pq.read_table("out.parquet").to_pydict() == {"buy": [1, 5]}


@pytest.mark.long
def test_rows_that_would_change_each_others_scores_go_alone(run):
    class Centered(torch.nn.Module):
        def forward(self, dense, embeddings):
            return embeddings["item"].sum(1) + (dense - dense.mean(0)).sum(1)

    table = coldrow.Table("item", rows_of(1), dtype="fp32")
    coldrow.export_tables("centered", [table], dense=Centered(), example_dense=np.ones((2, 1), np.float32))
    pq.write_table(pa.table({"dense": [1.0, 5.0, 90.0], "item": [0, 1, 2]}), "in.parquet")
    assert "each goes alone" in run("score in.parquet -o out.parquet --local centered")
    assert_close(pq.read_table("out.parquet")["default"].to_numpy(), rows_of(1)[:3].sum(1))


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("score in.parquet -o out.parquet --keep key", r"in.parquet, row 38: .*4000"),
        ("score in.parquet -o out.parquet", "--outputs NEW=item"),
        ("score in.parquet -o out.parquet --keep kye", "no column 'kye'"),
        ("score in.parquet -o out.parquet --columns itm=key", "no input 'itm'. Did you mean 'item'"),
        ("score in.parquet -o out.parquet --outputs x", "no output 'x'"),
        ("score in.parquet -o in.parquet", "among the inputs"),
        ("score out.parquet -o other.parquet", "cannot be read as Parquet"),
        ("score missing.parquet -o other.parquet", "no such file"),
        ("predict missing.json", "'missing.json' cannot be read"),
        ('predict \'{"sparse": {"item": [1,]}}\'', "not valid JSON.*column"),
        ("predict '{\"dense\": [NaN]}'", "not valid JSON.*column 12, where it has 'NaN"),
        ("predict --sample --candidates 1", "no catalog"),
        ("predict '{\"item\": [1]}'", "unknown field 'item'.*its features under `sparse`"),
    ],
)
def test_a_mistake_is_named_and_changes_no_file(run, at, tmp_path, line, message):
    pq.write_table(pa.table({"item": [4000 * (row == 37) for row in range(50)], "key": range(50)}), "in.parquet", 20)
    (tmp_path / "out.parquet").write_text("earlier")
    with pytest.raises(coldrow.ColdrowError, match=message):
        run(f"{line} {at('items')}")
    assert {path.name for path in tmp_path.iterdir()} == {"in.parquet", "out.parquet"}
    assert (tmp_path / "out.parquet").read_text() == "earlier"


@pytest.mark.long
def test_score_keeps_to_a_servers_limits_and_to_one_version(tmp_path):
    export_rows(tmp_path / "items", item=1)
    pq.write_table(pa.table({"item": np.arange(300)}), tmp_path / "in.parquet")
    gate, line = Gate(tmp_path), ("score", tmp_path / "in.parquet", "-o", tmp_path / "out.parquet", "--keep", "")
    limits = {"max_samples": 40, "max_queue": 1, "cache_size": "1MiB"}
    with ServerProcess(tmp_path / "items", **limits, **gate.settings) as server, ThreadPoolExecutor() as pool:
        with gate.shut(server, "items", {"item": singles([0])}):
            scoring = pool.submit(command, *line, "--batch", 30, "--target", server.target)
            eventually(lambda: scoring.done() or metrics(server).total("requests_total", status="RESOURCE_EXHAUSTED"))
            export_rows(tmp_path / "items", item=2)
            eventually(lambda: status_of(server, "items").serving_version == 2)
        for done, seed in ((scoring.result, 1), (lambda: command(*line, "--target", server.target), 2)):
            assert "300/300 rows" in done().stderr
            written = pq.read_table(tmp_path / "out.parquet")["item"].to_pylist()
            np.testing.assert_array_equal(np.float32(written), rows_of(seed)[:300])
