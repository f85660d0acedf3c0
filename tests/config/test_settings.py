"""Flags, variables and the config file."""

from pathlib import Path

import pytest

from coldrow import InvalidArgumentError
from coldrow.config.settings import Settings, gather_settings, read_tokens, unknown_variables
from tests.support.servers import ROOT, command

YAML = "path: models\ncache_size: 1.5GiB\npin:\n  dlrm: 3\n"


def from_file(tmp_path, content, name="coldrow.yaml", flags=None, environment=None):
    (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return gather_settings(flags or {}, environment or {}, tmp_path / name)


@pytest.mark.parametrize(
    ("size", "warns"), [("4", True), (4096, True), ("4KiB", False), ("0", False), (1 << 30, False)]
)
def test_a_small_size_without_a_unit_is_doubted(size, warns):
    warnings = []
    gather_settings({"path": "m", "cache_size": size}, {}, None, warnings.append)
    assert warnings == warns * [f"--cache-size is {size} bytes. If you meant more, give a unit, as in {size}MiB."]


def test_flags_override_variables_which_override_the_file(tmp_path):
    content, environment = "path: m\nport: 1\nmax_ids: 1\nmax_batch: 1", {"COLDROW_PORT": "2", "COLDROW_MAX_IDS": "2"}
    settings = from_file(tmp_path, content, flags={"port": "3", "max_ids": None}, environment=environment)
    assert (settings.port, settings.max_ids, settings.max_batch, settings.host) == (3, 2, 1, "127.0.0.1")


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("c.yaml", YAML),
        ("c.yml", YAML.replace("\n", "\r\n").encode("utf-8-sig")),
        ("c.yaml", YAML.encode("utf-16")),
        ("c.yaml", YAML.replace(" ", "\N{NO-BREAK SPACE}")),
        ("c.yaml", "Path: models\n--cache-size: 1536 MiB\npin: dlrm=3\nstate_dir:\n"),
        ("c.json", '{\n\t"path": "models",\n\t"cache_size": 1610612736, "pin": {"dlrm": 3}, "state_dir": null}'),
        ("c.toml", 'path = "models"\ncache-size = "1.5GiB"\n[pin]\ndlrm = 3\n'),
    ],
)
def test_a_config_reads_the_same_however_it_was_saved(tmp_path, name, content):
    assert from_file(tmp_path, content, name) == Settings(path=Path("models"), cache_size=3 << 29, pin={"dlrm": 3})


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("path: m\ncache_sise: 1GiB", "unknown key 'cache_sise'. Did you mean 'cache_size'"),
        ("path: m\nport: 1\nport: 2", "'port' comes twice"),
        ("path: m\nmax-ids: 1\nmax_ids: 2", "sets max_ids twice"),
        ("path: m\nport: 70000", "port in .*coldrow.yaml is '70000'"),
        ("path: m\ncache_size: 0.05", "is not a size"),
        ("path: m\ncache_size: [1]", "is not a size"),
        ("path: m\nslow_ms: nan", "slow_ms in"),
        ("path: m\npin: dlrm=newest", "pin in .* is 'newest'"),
        ("path: m\npin: dlrm=1, dlrm=2", "pinned twice"),
        ("path: m\ntls_cert: c.pem", "needs both"),
        ("path: m\nadmin_clients: a", "needs --tls-client-ca"),
        ("path = 'm'", "key: value"),
        ("path: m\npin:\n\tdlrm: 1", "Indent with spaces"),
        ("path: [", "not valid YAML"),
        (b"path: \xe9", "not UTF-8"),
        ("", "Say what to serve"),
    ],
)
def test_a_wrong_config_names_the_cause(tmp_path, content, message):
    with pytest.raises(InvalidArgumentError, match=message):
        from_file(tmp_path, content)


def test_kubernetes_service_variables_are_neither_read_nor_reported():
    environment = {"COLDROW_PORT": "tcp://127.0.0.1:1", "COLDROW_SERVICE_HOST": "x", "COLDROW_PORT_1_TCP_PROTO": "tcp"}
    assert gather_settings({"path": "m"}, environment, None).port == Settings.model_fields["port"].default
    assert unknown_variables(environment) == []


@pytest.mark.parametrize(
    ("flag", "variables", "message"),
    [("--cache-sise=1", {}, "--cache-size"), ("--port=0", {"COLDROW_MAX_IDS": "many"}, "COLDROW_MAX_IDS is 'many'")],
)
def test_the_command_reports_wrong_settings(tmp_path, flag, variables, message):
    result = command("serve", tmp_path, flag, NO_COLOR="1", **variables)
    assert result.returncode and message in result.stderr and "Traceback" not in result.stderr


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--pin", "a=1,b=2", "--pin", "a=3"], "--pin is 'a=1,b=2,a=3': A model is pinned twice"),
        (["--state-dir", Path(__file__) / "state"], "state cannot be written: Not a directory"),
    ],
)
def test_the_command_adds_up_pins_and_tries_the_state_folder(tmp_path, flags, message):
    assert message in command("serve", tmp_path, "--port=0", *flags).stderr


def test_token_files(tmp_path):
    file = tmp_path / "tokens"
    file.write_bytes("# deploy\r\n  first \r\n\r\nsecond".encode("utf-16"))
    assert read_tokens(file) == ["first", "second"]
    for content in ("", "# none yet\n", "Bearer secret\n"):
        file.write_text(content)
        with pytest.raises(InvalidArgumentError, match="one token a line") as caught:
            read_tokens(file)
        assert "secret" not in str(caught.value)


@pytest.mark.parametrize("name", Settings.model_fields)
def test_every_setting_is_documented_with_its_default(name):
    page, field = (ROOT / "docs" / "serving.md").read_text(), Settings.model_fields[name]
    table = page.partition("## Settings")[2].partition("\n## ")[0]
    (row,) = [line for line in table.splitlines() if line.startswith(f"| `{name}` |")]
    default = "" if field.is_required() or field.default is None else str(field.default)
    assert row.split("|")[2].strip(" `") == default
