"""The stored files have every field of the manifest and of a log entry, and the rare ones keep their meaning."""

import contextlib
import json
import shutil
import typing

import numpy as np
import pydantic
import pytest

import coldrow
from coldrow.bundle.folder import ModelFolder
from coldrow.bundle.manifest import Manifest, MergeRule
from coldrow.bundle.remap import id_map_names
from coldrow.models.metadata import metadata_of
from coldrow.process import ServerProcess
from coldrow.updates.batch import Batch
from coldrow.updates.log import UpdateLog
from coldrow.updates.state_folder import folder_of
from coldrow.workload.traffic import Requests, Traffic
from tests.export.models import opened_as_a_server
from tests.formats.make_rare import NUMBERS, SAMPLES, shard_of
from tests.formats.stored import HERE, RARE_RELEASES
from tests.support.servers import singles
from tests.support.updates import InProcess, connect

each_release = pytest.mark.parametrize("release", RARE_RELEASES, ids=lambda path: path.name)


def bundle_of(release, name):
    return ModelFolder.at(release / "rare" / name).open()


def declared(kind, field=None):
    """Each field below a type, and each value of the fields that are a choice."""
    if typing.get_origin(kind) is typing.Literal:
        yield from (f"{field}={value}" for value in typing.get_args(kind))
    elif isinstance(kind, type) and issubclass(kind, pydantic.BaseModel):
        for name, info in kind.model_fields.items():
            yield f"{kind.__name__}.{name}"
            yield from declared(info.annotation, f"{kind.__name__}.{name}")
    else:
        for argument in typing.get_args(kind):
            yield from declared(argument, field)


def used(value):
    """As `declared`, for the fields that do not have their default."""
    if isinstance(value, list):
        for item in value:
            yield from used(item)
    elif isinstance(value, pydantic.BaseModel):
        for name, info in type(value).model_fields.items():
            field, held = f"{type(value).__name__}.{name}", getattr(value, name)
            yield from [field] if held != info.default else []
            yield from [f"{field}={held}"] if isinstance(held, str) else used(held)


def test_every_field_of_the_manifest_is_in_a_stored_one():
    stored = {field for path in HERE.rglob("manifest.json") for field in used(Manifest.read(path))}
    assert not set(declared(Manifest)) - stored, "Add a bundle that has these to a make*.py, and a test of it."


def test_every_field_of_an_entry_is_in_a_stored_log(tmp_path):
    stored = set()
    for number, path in enumerate(path.parent for path in HERE.glob("**/log/CURRENT")):
        with contextlib.closing(UpdateLog(shutil.copytree(path, tmp_path / str(number)))) as log:
            for batch in log.between(log.state.trimmed, log.state.sequence):
                stored |= {name for name in Batch._fields if getattr(batch, name) not in (None, "", [])}
    assert stored == set(Batch._fields)


@each_release
@pytest.mark.parametrize("name", ["histories", "squeezed", "typed", "weighted", "timed", "divided"])
def test_a_bundle_gives_its_models_answers(release, name):
    case, bundle = json.loads((release / "rare/answers.json").read_text())[name], bundle_of(release, name)
    assert not bundle.verify() and bundle.manifest.digest() == case["digest"]
    sparse = {feature: tuple(map(np.array, parts)) for feature, parts in case["sparse"].items()} or None
    with coldrow.load(bundle.path, "1MiB") as model:
        if "rank" in case:
            got, expected = model.rank(case["dense"], sparse, np.arange(SAMPLES)), {"default": case["rank"]}
            assert model.stats()["stored_vectors"] > 0
        else:
            got, expected = model.predict(case["dense"], sparse), case["predict"]
    for output, values in expected.items():
        np.testing.assert_allclose(got[output], values, rtol=1e-4, atol=1e-4, err_msg=output)


@each_release
def test_the_conditions_for_merging(release):
    histories, squeezed = (bundle_of(release, name).manifest.dense for name in ("histories", "squeezed"))
    rules = [MergeRule(feature="seen", as_long_as="brands"), MergeRule(feature="brands", shortest=1, longest=3)]
    assert histories.merge_rules == rules
    assert (histories.fewest_merged_samples, squeezed.smallest_merged_size) == (2, 2)


@each_release
def test_what_a_catalog_says_of_its_items(release):
    typed, weighted = (bundle_of(release, name).manifest.catalog for name in ("typed", "weighted"))
    assert {spec.name for spec in typed.inputs if spec.dtype == spec.name} == NUMBERS.keys()
    assert {bags.values: bags.kind for bags in typed.flat_bags} == {"words": "edges", "tags": "lengths"}
    assert {f.name: (f.weighted, f.max_length) for f in weighted.features} == {
        "tags": (True, None),
        "words": (False, 5),
    }


@each_release
def test_logged_items_keep_their_weights(release, tmp_path):
    case = json.loads((release / "rare/answers.json").read_text())["weighted"]
    model = shutil.copytree(release / "rare/weighted", tmp_path / "weighted")
    state = shutil.copytree(release / "rare/weighted-state", folder_of(tmp_path / "state", "weighted")).parents[1]
    with ServerProcess(model, state_dir=state, update_index_size="1MiB") as server, connect(server) as client:
        got = client.rank(None, {"user": tuple(map(np.array, case["sparse"]["user"]))}, np.arange(SAMPLES) + SAMPLES)
    np.testing.assert_allclose(got["default"], case["rank"], rtol=1e-4, atol=1e-4)


@each_release
def test_made_up_requests_have_a_value_for_each_id_of_a_feature(release):
    served = opened_as_a_server(bundle := bundle_of(release, "timed"))
    (field,), (size,) = bundle.manifest.dense.recipe.fields, bundle.manifest.dense.recipe.free_sizes
    assert field.is_feature and field.input == size.feature == "seen"
    made_up = next(Requests(metadata_of(served), Traffic(batch=30)).inputs())
    (answer,), _ = served.run([served.check("predict", made_up)])
    served.release()
    assert answer["default"].shape == (30,)


@each_release
def test_a_shard_servers_base_names_the_id_maps(release, tmp_path):
    """The log's entries have these names too, so a release must not name a map differently."""
    shutil.copytree(release / "rare/shard-state", tmp_path / "state")
    (stored,) = map(Manifest.read, tmp_path.glob("state/bases/*/manifest.json"))
    assert stored.part.id_maps == id_map_names(ModelFolder.at(release / "models/mapped").open().manifest) != {}
    with shard_of(shutil.copytree(release / "models/mapped", tmp_path / "mapped"), tmp_path) as served:
        assert served.base.path.is_relative_to(tmp_path / "state")
        (rows,) = served.lookup({served.base.manifest.features[0].name: singles(range(4))}).values()
    assert (rows == 7).all(axis=1).tolist() == [False, False, False, True]


@each_release
def test_a_log_with_a_discard_and_an_eviction_by_each_policy(release, tmp_path):
    expected = json.loads((release / "rare/evicted.json").read_text())
    shutil.copytree(release / "rare/evicting-state", tmp_path / "state")
    origin = ModelFolder.at(shutil.copytree(release / "rare/evicting", tmp_path / "evicting")).open()

    def first_columns():
        answer = served.lookup(dict.fromkeys(expected, singles(range(4))))
        return {table: rows[:, 0].tolist() for table, rows in answer.items()}

    with contextlib.closing(InProcess(tmp_path, origin, update_index_size="64KiB")) as served:
        state = served.model.log.state
        assert (state.trimmed, state.sequence, state.evicted_rows) == (1, 5, {"l2_norm": 2})
        assert first_columns() == {table: [1, 2, 3, 4] for table in expected} | {"l2_norm": expected["l2_norm"]}
        assert served.model.owes_eviction(served.base)
        served.flush()
        assert first_columns() == expected
