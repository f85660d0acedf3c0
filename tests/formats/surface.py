"""The public surface as lines of facts, so that an addition leaves every line true and a change does not.

`python -m tests.formats.surface` pins today's in surface.txt.
"""

import importlib
import inspect
import pkgutil
import re
import subprocess
import sys
from pathlib import Path

import typer
import yaml

import coldrow
from coldrow import cli, sizes
from coldrow.clients.admin import AdminClient, Metrics
from coldrow.clients.updates import Acknowledgement
from coldrow.config.settings import Settings
from coldrow.planner import estimate, layout
from coldrow.process import ServerProcess
from coldrow.updates.snapshots.handles import SnapshotTable
from coldrow.updates.snapshots.snapshot import Snapshot
from tests.formats.stored import RELEASES
from tests.support.servers import ROOT

PINNED = Path(__file__).with_name("surface.txt")
# Users get these from calls, and make none themselves.
RETURNED = (Acknowledgement, Snapshot, SnapshotTable, layout.Layout, layout.TableLayout)
RETURNED += (estimate.Estimate, estimate.Item, estimate.Point, estimate.Speed, estimate.TableFigures)
_CALL = re.compile(r"(async )?[\w.]+\([\w, ]*\)")


def python_names():
    for name in coldrow.__all__:
        member = getattr(coldrow, name)
        if not inspect.isclass(member):
            yield from signature_of(f"coldrow.{name}", member)
        elif issubclass(member, Exception):
            yield f"coldrow.{name} has the status {member.status}"
            yield from (f"coldrow.{name} is a {base.__name__}" for base in member.__mro__[1:-3])
        else:
            yield from class_members(f"coldrow.{name}", member)
    for cls in (*RETURNED, AdminClient, Metrics, ServerProcess):  # The examples import the last three, and the sizes.
        yield from class_members(cls.__name__, cls)
    for function in (sizes.parse_size, sizes.format_size):
        yield from signature_of(function.__name__, function)


def class_members(name, cls):
    fields = getattr(cls, "model_fields", None)
    if fields is None and cls not in (coldrow.Model, *RETURNED):
        yield from signature_of(name, cls)
    bases = [base for base in cls.__mro__ if base.__module__.startswith("coldrow")]
    members = {key for base in bases for key in vars(base)}
    members |= set(re.findall(r"\bself\.(\w+)(?=[\w., ]* = )", "".join(map(inspect.getsource, bases))))
    for key in sorted(members - {"model_config"} | set(fields or ())):
        if not key.startswith("_"):
            member = getattr(cls, key, None)
            yield from signature_of(f"{name}.{key}", member) if inspect.isroutine(member) else [f"{name}.{key}"]


def signature_of(name, function):
    parameters = [p for p in inspect.signature(function).parameters.values() if p.name != "self"]
    named = [p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
    required = ", ".join(parameter.name for parameter in named if parameter.default is parameter.empty)
    yield f"{'async ' * inspect.iscoroutinefunction(function)}{name}({required})"
    if any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters):
        yield f"{name} takes other keywords"
    for place, parameter in enumerate(named):
        if parameter.default is not parameter.empty:
            position = "" if parameter.kind is parameter.KEYWORD_ONLY else f" at {place}"
            yield f"{name} takes {parameter.name}={parameter.default!r}{position}"
        elif parameter.kind is not parameter.KEYWORD_ONLY:
            yield f"{name} takes {parameter.name} at {place}"


def commands():
    app = typer.Typer()
    app.registered_callback = cli.app.registered_callback
    for found in pkgutil.iter_modules(cli.__path__):
        getattr(importlib.import_module(f"coldrow.cli.{found.name}"), "register", lambda _: None)(app)
    return flags_of("$ coldrow", typer.main.get_command(app))


def flags_of(name, command):
    yield " ".join([name, *(param.opts[0] for param in command.params if param.required)])
    for place, param in enumerate(param for param in command.params if param.param_type_name == "argument"):
        yield f"{name} takes {param.name} at {place}"
    for param in (param for param in command.params if param.param_type_name == "option"):
        default = "" if param.default is None or param.is_flag else f", by default {param.default!r}"
        for flag in (*param.opts, *param.secondary_opts):
            yield f"{name} {flag}{'' if param.is_flag else ' VALUE'}{' ...' * param.multiple}{default}"
        if param.envvar:
            yield f"{name} reads {param.envvar}"
    for word, below in getattr(command, "commands", {}).items():
        yield from flags_of(f"{name} {word}", below)


def settings():
    for name, field in Settings.model_fields.items():
        yield f"setting {name}{'' if field.is_required() else f' = {field.default!r}'}"


def protocols():
    # Only here: tritonclient, which other tests import, defines KServe's messages too.
    from coldrow.protos import coldrow_v1_pb2, kserve_pb2, links_pb2, predictor_pb2, shared_log_pb2

    # The messages between servers count too, as servers of two releases meet in a rolling upgrade.
    for module in (coldrow_v1_pb2, kserve_pb2, links_pb2, predictor_pb2, shared_log_pb2):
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


def http_paths():
    from coldrow.rpc.http import paths  # KServe's messages clash with tritonclient's, which other tests import.

    yield from (f"http {verb} {path}" for verb, path in paths._PATHS.values())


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
    parts = (python_names(), commands(), settings(), protocols(), http_paths(), statistics(), metrics(), chart)
    return [line for part in parts for line in part]


def surface_in_a_new_process():
    script = "from tests.formats.surface import surface; print(*surface(), sep=chr(10))"
    return subprocess.check_output([sys.executable, "-c", script], cwd=ROOT, text=True).splitlines()


def broken_lines(pinned, today):
    """The pinned lines that no longer hold. An argument that was required may have gained a default."""
    calls = dict(line[:-1].split("(") for line in today if _CALL.fullmatch(line))
    held = {*today, *(re.sub(r"( takes \w+)=.*( at \d+)$", r"\1\2", line) for line in today)}

    def still_binds(line):
        name, required = line[:-1].split("(")
        takes = f"{name.removeprefix('async ')} takes "
        optional = {other.removeprefix(takes).partition("=")[0] for other in today if other.startswith(takes)}
        before, now = (set(names.split(", ")) - {""} for names in (required, calls.get(name, "")))
        return name in calls and now <= before <= now | optional

    return [line for line in pinned if line not in held and not (_CALL.fullmatch(line) and still_binds(line))]


if __name__ == "__main__":
    if broken := broken_lines(PINNED.read_text().splitlines(), lines := surface()):
        sys.exit("\n".join([f"These no longer hold. Only if no release has them, delete them from {PINNED}:", *broken]))
    PINNED.write_text("\n".join(lines) + "\n")
