"""The public surface as lines of facts, so that an addition leaves every line true and a change does not.

`python -m tests.formats.surface` pins today's in surface.txt.
"""

import importlib
import inspect
import pkgutil
import re
from pathlib import Path

import typer
import yaml

import coldrow
from coldrow import cli
from coldrow.clients.updates import Acknowledgement
from coldrow.config.settings import Settings
from coldrow.planner import layout, result
from coldrow.updates.snapshots.handles import SnapshotTable
from coldrow.updates.snapshots.snapshot import Snapshot
from tests.formats.stored import RELEASES
from tests.support.servers import ROOT

PINNED = Path(__file__).with_name("surface.txt")
# Users get these from calls, and make none themselves.
RETURNED = (Acknowledgement, Snapshot, SnapshotTable, layout.Layout, layout.TableLayout)
RETURNED += (result.Estimate, result.Item, result.Point, result.Speed, result.TableFigures)


def python_names():
    for name in coldrow.__all__:
        own = getattr(coldrow, name)
        if not inspect.isclass(own):
            yield from signature_of(f"coldrow.{name}", own)
        elif issubclass(own, Exception):
            yield f"coldrow.{name} has the status {own.status}"
            yield from (f"coldrow.{name} is a {base.__name__}" for base in own.__mro__[1:-3])
        else:
            yield from class_members(f"coldrow.{name}", own)
    for own in RETURNED:
        yield from class_members(own.__name__, own)


def class_members(name, own):
    fields = getattr(own, "model_fields", None)
    if fields is None and own not in (coldrow.Model, *RETURNED):
        yield from signature_of(name, own)
    members = {key for base in own.__mro__ if base.__module__.startswith("coldrow") for key in vars(base)}
    members |= set(re.findall(r"\bself\.(\w+)(?=[\w., ]* = )", inspect.getsource(own)))
    for key in sorted(members - {"model_config"} | set(fields or ())):
        if not key.startswith("_"):
            member = getattr(own, key, None)
            yield from signature_of(f"{name}.{key}", member) if inspect.isroutine(member) else [f"{name}.{key}"]


def signature_of(name, function):
    parameters = [own for own in inspect.signature(function).parameters.values() if own.name != "self"]
    named = [own for own in parameters if own.kind not in (own.VAR_POSITIONAL, own.VAR_KEYWORD)]
    required = ", ".join(own.name for own in named if own.default is own.empty)
    yield f"{'async ' * inspect.iscoroutinefunction(function)}{name}({required})"
    if any(own.kind is own.VAR_KEYWORD for own in parameters):
        yield f"{name} takes other keywords"
    for place, own in enumerate(named):
        if own.default is not own.empty:
            yield f"{name} takes {own.name}={own.default!r}{'' if own.kind is own.KEYWORD_ONLY else f' at {place}'}"
        elif own.kind is not own.KEYWORD_ONLY:
            yield f"{name} takes {own.name} at {place}"


def commands():
    app = typer.Typer()
    app.registered_callback = cli.app.registered_callback
    for found in pkgutil.iter_modules(cli.__path__):
        getattr(importlib.import_module(f"coldrow.cli.{found.name}"), "register", lambda _: None)(app)
    return flags_of("$ coldrow", typer.main.get_command(app))


def flags_of(name, command):
    yield " ".join([name, *(own.opts[0] for own in command.params if own.required)])
    for place, own in enumerate(own for own in command.params if own.param_type_name == "argument"):
        yield f"{name} takes {own.name} at {place}"
    for own in (own for own in command.params if own.param_type_name == "option"):
        default = "" if own.default is None or own.is_flag else f", by default {own.default!r}"
        for flag in (*own.opts, *own.secondary_opts):
            yield f"{name} {flag}{'' if own.is_flag else ' VALUE'}{' ...' * own.multiple}{default}"
        if own.envvar:
            yield f"{name} reads {own.envvar}"
    for word, below in getattr(command, "commands", {}).items():
        yield from flags_of(f"{name} {word}", below)


def settings():
    for name, field in Settings.model_fields.items():
        yield f"setting {name}{'' if field.is_required() else f' = {field.default!r}'}"


def protocols():
    # Only here: tritonclient, which other tests import, defines KServe's messages too.
    from coldrow.protos import coldrow_v1_pb2, kserve_pb2, links_pb2, predictor_pb2

    # The links too, as servers of two releases meet in a rolling upgrade.
    for module in (coldrow_v1_pb2, kserve_pb2, links_pb2, predictor_pb2):
        file = module.DESCRIPTOR
        for method in (method for service in file.services_by_name.values() for method in service.methods):
            request = f"{'stream ' * method.client_streaming}{method.input_type.name}"
            yield f"rpc {method.full_name}({request}) {'stream ' * method.server_streaming}{method.output_type.name}"
        for enum in file.enum_types_by_name.values():
            yield from (f"enum {enum.full_name}.{value.name} = {value.number}" for value in enum.values)
        messages = list(file.message_types_by_name.values())
        for message in messages:
            messages += message.nested_types
            for field in message.fields:
                named = field.message_type or field.enum_type
                label = "repeated " * field.is_repeated + "optional " * bool(field.containing_oneof)
                yield f"field {field.full_name} = {field.number}: {label}{named.name if named else _type_name(field)}"


def _type_name(field):
    return next(key[5:].lower() for key in dir(field) if key.startswith("TYPE_") and getattr(field, key) == field.type)


def statistics():
    with coldrow.load(RELEASES[-1] / "models/shop") as model:
        yield from (f"statistic {key}" for key in model.stats())


def metrics():
    """As documented. Another test holds the server to that table."""
    table = (ROOT / "docs/serving.md").read_text().partition("| Metric |")[2].partition("\n\n")[0]
    for names in re.findall(r"^\| (`.*?) \|", table, re.MULTILINE):
        yield from (f"metric {name}" for name in re.findall(r"`(\w+)`", names))


def chart_values(name, value):
    yield name
    for key, below in value.items() if isinstance(value, dict) else ():
        yield from chart_values(f"{name}.{key}", below)


def surface():
    chart = chart_values("chart", yaml.safe_load((ROOT / "deploy/helm/coldrow/values.yaml").read_text()))
    return [*python_names(), *commands(), *settings(), *protocols(), *statistics(), *metrics(), *chart]


if __name__ == "__main__":
    PINNED.write_text("\n".join(surface()) + "\n")
