import os
import traceback

import pytest

from edge_agent.sensor.settings import resolve_sensor_settings
from edge_agent.settings import AgentSettings
from fog_gateway.settings import GatewaySettings
from tests.support.command import run_failing_command
from wire.errors import WireError
from wire.settings import environment
from wire.settings.loader import load_settings
from wire.settings.sections import BrokerSettings

COMMON_SETTINGS = f"""
name = "a"
anchor = {{chain_id = 1, contract = "0x{"1" * 40}", owner = "0x{"2" * 40}"}}
tls = {{authority = "ca.pem", certificate = "tls.pem", key = "tls.key"}}
"""


@pytest.fixture
def settings_path(tmp_path):
    (path := tmp_path / "agent.toml").write_text(
        COMMON_SETTINGS + 'state = "state"\ngateway = {name = "g", dial = "g:1"}\nbroker = {host = "b", port = 1}'
    )
    return path


def add_prefix(**variables):
    return {f"BLOCKHFL_{name}": value for name, value in variables.items()}


def test_variables_are_typed_like_the_file(settings_path):
    variables = add_prefix(
        BROKER__PORT="8883",
        BROKER__PASSWORD="1234",
        SENSORS='["door"]',
        ACCEPT_LABELS="true",
        STATE="other",
        INFERENCE__RUNTIME="tflite",
        CHAIN="",
    )
    settings = load_settings(settings_path, AgentSettings, variables | {"HOME": "/"})
    assert settings.broker == BrokerSettings(host="b", port=8883, password="1234")
    assert (settings.sensors, settings.accept_labels, settings.chain) == (("door",), True, None)
    assert (settings.state, settings.inference.runtime) == (settings_path.parent / "other", "tflite")


def test_variables_supply_missing_keys(tmp_path):
    (path := tmp_path / "gateway.toml").write_text(COMMON_SETTINGS + 'listen = "[::]:1"\nkey = "k"\nstore = "s"')
    settings = load_settings(path, GatewaySettings, add_prefix(CHAIN="http://chain:8545", HTTP__LISTEN="0.0.0.0:7480"))
    assert (settings.chain, settings.http.listen) == ("http://chain:8545", "0.0.0.0:7480")


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("BROKER_HOST", "hunter2", "Did you mean BLOCKHFL_BROKER__HOST"),
        ("FINALITY", "hunter2", "names no setting of this role"),
        ("BROKER__PORT", "hunter2", "written as in the file"),
        ("BROKER__PORT", '"hunter2"', "Expected `int`"),
        ("BROKER__HOST", "hunter2..", "`broker` is not valid"),
        ("BROKER__TLS__KEY", "hunter2", "missing required field"),
        ("INFERENCE__RUNTIME", "hunter2", "`inference.runtime` is not valid"),
        ("ALERTS__MUTE", '[{address = "hunter2"}]', "`alerts.mute` is not valid"),
        ("NAME", "hunter2!", "matching regex"),
    ],
)
def test_error_names_the_variable_and_omits_its_value(settings_path, name, value, message):
    with pytest.raises(WireError, match=message) as error_info:
        load_settings(settings_path, AgentSettings, add_prefix(**{name: value}))
    assert f"BLOCKHFL_{name}" in str(error_info.value)
    assert "hunter2" not in "".join(traceback.format_exception(error_info.value))


def test_file_error_is_not_attributed_to_a_variable(settings_path):
    settings_path.write_text("nmae = 1" + settings_path.read_text())
    with pytest.raises(WireError, match=r"agent\.toml: .*nmae"):
        load_settings(settings_path, AgentSettings, add_prefix(NAME="b"))


def test_environment_is_ignored_by_default(settings_path, monkeypatch):
    monkeypatch.setenv("BLOCKHFL_NAME", "b")
    assert load_settings(settings_path, AgentSettings).name == "a"


def test_sensor_options_override_variables(tmp_path):
    (path := tmp_path / "sensor.toml").write_text('site = "a"\nbroker.host = "b"')
    settings = resolve_sensor_settings(
        path, add_prefix(SITE="c", NAME="d"), interface=None, broker=None, site=None, name="e"
    )
    assert (settings.site, settings.name) == ("c", "e")


@pytest.mark.parametrize("command", ["agent", "gateway", "sensor", "status"])
def test_each_command_reads_the_environment(settings_path, command):
    assert "BLOCKHFL_NMAE" in run_failing_command(command, settings_path, env=os.environ | add_prefix(NMAE="b"))


def test_remove_overrides_drops_only_prefixed_variables():
    assert environment.remove_overrides(add_prefix(CHAIN="x") | {"HOME": "/"}) == {"HOME": "/"}
