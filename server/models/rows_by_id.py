"""Turns an update that names rows by the ids of requests into one that names them by number."""

import numpy as np

from ..bundle.remap import COMPUTED_IDS
from ..errors import InvalidArgumentError, listed, quoted, suggestion
from ..protos import coldrow_v1_pb2 as pb
from ..wire.inputs import as_integers
from ..wire.messages import read_flat, read_tensor, write_tensor
from .loaded_model import LoadedModel


def resolve_ids(request: pb.UpdateRequest, model: LoadedModel) -> int:
    """Rewrites the request in place, and returns how many ids it has left out.

    The writer and the shard servers get row numbers, and the ids too, for the versions that have another id map.
    """
    skipped = 0
    if model.is_shard:
        raise InvalidArgumentError("A shard server has no id maps. Send updates by id to a front.")
    for change in request.changes:
        if not (table := change.table_by_id):
            continue
        id_map = model.id_map_names.get(table, "")
        _check_takes_request_ids(table, id_map, model)
        change.table = table
        remap, sent = model.engine.streams.remap_of_table.get(table), []
        for tensor, companions in ((change.ids, (change.rows, change.scores)), (change.deleted_ids, ())):
            what = f"The ids of table {quoted(table)}"
            ids = as_integers(read_flat(tensor, what), what).astype(np.int64)
            if remap is None:
                sent.append(ids)
                continue
            rows = remap.exclusive_rows_of(ids)
            sent.append(ids[rows >= 0])
            if len(rowless := ids[rows < 0]) and change.skip_unknown_ids:
                for companion in companions:
                    _keep(companion, rows >= 0, table)
                rows, skipped = rows[rows >= 0], skipped + len(rowless)
            elif len(rowless):
                raise InvalidArgumentError(
                    f"In table {quoted(table)}, {len(rowless)} id(s) have no row of their own in version "
                    f"{model.version}, such as {rowless[0]}. Such an id is unknown, is pruned or shares its row with "
                    "other ids. Nothing was changed. Leave those ids out, or export a version that has rows for them."
                )
            tensor.Clear()
            write_tensor(tensor, rows, flat=True)
        change.id_map = id_map
        change.request_ids.Clear()
        write_tensor(change.request_ids, np.concatenate(sent), flat=True)
    return skipped


def _keep(tensor: pb.Tensor, kept: np.ndarray, table: str) -> None:
    if not tensor.data:
        return
    what = f"The rows or scores of table {quoted(table)}"
    array = read_tensor(tensor, what) if tensor.shape else read_flat(tensor, what)
    if array.shape[:1] != kept.shape:
        raise InvalidArgumentError(f"{what} have the shape {list(array.shape)}, and there are {len(kept)} ids.")
    array = array[kept]
    tensor.Clear()
    write_tensor(tensor, array)


def _check_takes_request_ids(table: str, id_map: str, model: LoadedModel) -> None:
    manifest = model.manifest
    if table not in (tables := [spec.name for spec in manifest.embedding_tables]):
        raise InvalidArgumentError(
            f"The model has no table {quoted(table)}.{suggestion(table, tables)} Its tables are {listed(tables)}."
        )
    if id_map == COMPUTED_IDS:
        raise InvalidArgumentError(
            f"The model computes the ids that it looks up in table {quoted(table)}, so the id in a request does not "
            "tell the row. Nothing was changed. Update this table by row number, without `by_id`."
        )
