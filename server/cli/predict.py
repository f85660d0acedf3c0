"""`coldrow predict` and `coldrow score`, which call a server's model or load one themselves."""

import signal
import sys
import time
from pathlib import Path
from typing import Annotated, Any

import typer

from ..clients.client import Client
from ..errors import InvalidArgumentError, UnavailableError, quoted
from ..protos import coldrow_v1_pb2 as pb
from ..reports.terminal import show
from ..system.imports import lasting_objects
from .loadtest import check_writable, items_of
from .remote import Remote, remote_command

_LOCAL = "Without a server"
_SCORE_RETRIES = 20  # They wait out a restart of about half a minute.

ModelName = Annotated[str, typer.Option(help="The server's model. It may be left out when the server has one.")]
Version = Annotated[int | None, typer.Option(min=1, max=2**62, help="Instead of the serving or the newest one.")]
Local = Annotated[Path | None, typer.Option(help="Load the model in this folder.", rich_help_panel=_LOCAL)]


@remote_command
def predict(
    remote: Remote,
    request: Annotated[str, typer.Argument(help="A JSON file, the JSON itself, or - for standard input.")] = "-",
    sample: Annotated[bool, typer.Option("--sample", help="Print a request that the model takes.")] = False,
    candidates: Annotated[str, typer.Option(help="With --sample: rank these items, with commas between.")] = "",
    model: ModelName = "",
    version: Version = None,
    local: Local = None,
) -> None:
    """Send one JSON request, and print the answer. A request with `candidates` ranks them."""
    from ..wire.json_values import parse_object

    if sample and request != "-":
        raise InvalidArgumentError("--sample prints a request and reads none. To save it, add `> request.json`.")
    if candidates and not sample:
        raise InvalidArgumentError('--candidates goes with --sample. A request lists its own, as "candidates".')
    document = {} if sample else parse_object(_text_of(request))
    if version and document.setdefault("version", version) != version:
        raise InvalidArgumentError("The request names another version than --version does. Give one.")
    with _opened(remote, model, local, _version_in(document), {"cache_size": 0}) as served:
        described = served.metadata(version=_version_in(document))
        print(_sample(described, items_of(candidates)) if sample else _answer(served, described, document))


@remote_command
def score(
    remote: Remote,
    inputs: Annotated[list[Path], typer.Argument(help="Parquet files or folders of them, with a sample a row.")],
    output: Annotated[Path, typer.Option("--output", "-o", help="The Parquet file to write.")],
    columns: Annotated[
        list[str] | None,
        typer.Option(help="INPUT=COLUMN, where their names differ. A dense input may take several: dense=I*,age."),
    ] = None,
    keep: Annotated[str, typer.Option(help="The columns to copy to the output, with commas.")] = "*",
    outputs: Annotated[str, typer.Option(help="The outputs to write, each as OUTPUT or as COLUMN=OUTPUT.")] = "",
    batch: Annotated[int | None, typer.Option(min=1, max=2**20, help="The most rows in a request.")] = None,
    concurrency: Annotated[int, typer.Option(min=1, max=256, help="Requests under way.")] = 4,
    model: ModelName = "",
    version: Version = None,
    local: Local = None,
    cache_size: Annotated[
        str | None, typer.Option(help="The row cache's size.", show_default="1GiB", rich_help_panel=_LOCAL)
    ] = None,
    out_of_range: Annotated[
        str | None, typer.Option(help="error, or zeros for ids past a table's end.", rich_help_panel=_LOCAL)
    ] = None,
) -> None:
    """Score each row of Parquet files, and write the rows with their scores to another."""
    from ..clients.scoring import USUAL_BATCH, Choices, Scoring
    from ..reports.progress import row_progress
    from ..system.parquet_rows import dataset_at

    loading = {name: value for name, value in (("cache_size", cache_size), ("out_of_range", out_of_range)) if value}
    if loading and not local:
        raise InvalidArgumentError("--cache-size and --out-of-range go with --local. A server has its own settings.")
    check_writable(output := output.expanduser())
    if output.exists() and not output.is_file():
        raise InvalidArgumentError(f"{output} is not a plain file. Give --output one.")
    if any(output.resolve().is_relative_to(path.expanduser().resolve()) for path in inputs):
        raise InvalidArgumentError(f"{output} is among the inputs. Give --output a file outside them.")
    by_input = {name: items_of(value) for name, value in _pairs("--columns", columns or [], "INPUT=COLUMN").items()}
    by_column = _pairs("--outputs", [o if "=" in o else f"{o}={o}" for o in items_of(outputs)], "COLUMN=OUTPUT")
    files = dataset_at(inputs)
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))  # The partial file is then removed.
    with _opened(remote, model, local, version, loading, _SCORE_RETRIES) as served:
        described = served.metadata(version=version)
        if not (batch or described.batchable):
            show("A row's scores may depend on the others in its request, so each goes alone. --batch changes that.")
        size = batch or (USUAL_BATCH if described.batchable else 1)
        scoring = Scoring(served, described, files, Choices(by_input, items_of(keep), by_column, size, concurrency))
        rows, began = sum(file.rows for file in files), time.monotonic()
        with row_progress("Scoring", rows) as advance:
            scoring.write(output.resolve(), advance)
    seconds = time.monotonic() - began
    show(f"Wrote {output}: {rows:,} rows, scored by {described.name} version {described.version} in {seconds:.1f} s.")
    if scoring.nan_scores:
        show(f"{scoring.nan_scores:,} of the scores are NaN.")


def _opened(
    remote: Remote, model: str, local: Path | None, version: int | None, loading: dict[str, Any], retries: int = 0
) -> Any:
    if local is None:
        with Client(**remote.keywords(), model=model, retries=0) as client:  # A wrong address shows at once.
            try:
                client.metadata(version=version)
            except UnavailableError as error:
                raise UnavailableError(f"{error} To do without a server, give --local FOLDER.") from None
            except InvalidArgumentError as error:
                raise error if model else InvalidArgumentError(f"{error} Give it as --model.") from None
        return Client(**remote.keywords(), model=model, retries=retries)
    if model:
        raise InvalidArgumentError("--model names a server's model. With --local, give the model's own folder.")
    with lasting_objects():
        from ..models.local import load

    return load(local.expanduser(), version=version, **loading)


def _pairs(flag: str, items: list[str], form: str) -> dict[str, str]:
    pairs: dict[str, str] = {}
    for item in items:
        name, _, value = (part.strip() for part in item.partition("="))
        if not (name and items_of(value)) or name in pairs or "=" in value:
            raise InvalidArgumentError(f"{flag} takes {form}, once for each name, and not {quoted(item)}.")
        pairs[name] = value
    return pairs


def _text_of(request: str) -> bytes:
    if request.lstrip().startswith("{"):
        return request.encode(errors="surrogateescape")
    if request == "-" and sys.stdin.isatty():
        raise InvalidArgumentError("Give a JSON request. `coldrow predict --sample` prints one to start from.")
    try:
        return sys.stdin.buffer.read() if request == "-" else Path(request).expanduser().read_bytes()
    except OSError as error:
        raise InvalidArgumentError(f"{quoted(request)} cannot be read: {error.strerror}.") from None


def _version_in(document: dict[str, Any]) -> int | None:
    """Reading the request refuses one that is not valid."""
    version = document.get("version")
    return version if type(version) is int and 0 < version < 2**63 else None


def _answer(served: Any, model: pb.ModelMetadata, document: dict[str, Any]) -> str:
    from ..wire.json_requests import read_request, write_answer
    from ..wire.ranking import Ranking

    request = read_request("rank" if "candidates" in document else "predict" if model.outputs else "lookup", document)
    options: dict[str, Any] = {"outputs": request.outputs or None, "version": request.version or None}
    if isinstance(served, Client):
        options |= {"split_key": request.split_key or None, "min_update_sequence": request.min_update_sequence}
    elif request.min_update_sequence > model.update_sequence:
        raise InvalidArgumentError("Only a server applies live updates. Leave `min_update_sequence` out, or --local.")
    if isinstance(inputs := request.inputs, Ranking):
        user, candidates, top_k, by, skips_unknown = inputs
        options["unknown"] = "skip" if skips_unknown else "error"
        answer = served.rank(user.dense, user.groups, candidates, top_k, by, **options)
    elif model.outputs:
        answer = served.predict(inputs.dense, inputs.groups, shared=inputs.shared, **options)
    else:
        answer = served.lookup(inputs.groups, shared=inputs.shared, **options)
    return write_answer(model.name, answer, request.id_form).decode()


def _sample(model: pb.ModelMetadata, candidates: list[str]) -> str:
    from ..wire.json_requests import write_request
    from ..wire.json_values import integers
    from ..workload.rankings import user_side
    from ..workload.traffic import Requests, Traffic

    if candidates and not model.HasField("catalog"):
        raise InvalidArgumentError(f"{quoted(model.name)} has no catalog to rank items from. Leave --candidates out.")
    fields = {"candidates": integers(list(candidates), "The --candidates")} if candidates else {}
    traffic = Traffic(batch=1 if candidates else 2, seed=0)
    inputs = next(Requests(user_side(model) if candidates else model, traffic).inputs())
    groups = [group._replace(weights=_short(group.weights)) for group in inputs.groups]
    dense = {name: _short(array) for name, array in inputs.dense.items()}
    return write_request(inputs._replace(dense=dense, groups=groups), **fields)


def _short(array: Any) -> Any:
    return array.astype(float).round(2) if array is not None and array.dtype.kind == "f" else array


def register(app: typer.Typer) -> None:
    app.command()(predict)
    app.command()(score)
