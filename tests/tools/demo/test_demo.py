import json
import re
import signal

import pytest
import requests

from tests.support.command import (
    filter_running_processes,
    read_until,
    run_command,
    run_failing_command,
    start_command,
    write_csv,
)
from tests.support.environment import wait_until
from tools.traffic.synthetic_rows import generate_rows


def read_alerts(directory):
    return [json.loads(line)["blockhfl"] for line in (directory / "alerts.jsonl").read_text().splitlines()]


@pytest.mark.slow
def test_demo_runs_its_scenario_restarts_a_killed_agent_and_exits_on_sigint(tmp_path):
    with start_command("demo", "--out", tmp_path) as demo:
        output = read_until(demo, "More attacks follow")
        url, token = re.search(r"Dashboard of site-1: (\S+)#token=(\S+)", output).groups()
        assert "<title>Block-HFL" in requests.get(url, timeout=30).text
        url = re.search(r"Dashboard of site-2: (\S+)#", output)[1]  # the site of the scenario's scan
        with requests.Session() as http_session:
            http_session.headers["Authorization"] = f"Bearer {token}"

            def get_json(path):
                return http_session.get(f"{url}api/{path}", timeout=30).json()

            wait_until(lambda: 1 in [round["round"] for round in get_json("rounds")["items"]])
            incident_path = f"incidents/{get_json('incidents?class=Scanning')['items'][-1]['id']}"
            http_session.post(
                f"{url}api/{incident_path}/verdict", json={"kind": "confirm"}, timeout=30
            ).raise_for_status()
            wait_until(lambda: get_json(incident_path)["verdict"]["outcome"] != "pending")
            assert get_json(incident_path)["verdict"]["outcome"] == "applied"
            (agent,) = (
                child
                for child in demo.children(recursive=True)
                if child.name() == "agent-2" and child.parent().name() != "agent-2"
            )

            def get_agent_state():
                return next(device["state"] for device in get_json("devices") if device["name"] == "agent-2")

            agent.kill()
            wait_until(lambda: get_agent_state() == "offline", interval_seconds=0.2)
            read_until(demo, "agent-2 is starting again")
            wait_until(lambda: get_agent_state() == "online", interval_seconds=0.2)
            read_until(demo, "alert  site-2")
        descendants = demo.children(recursive=True)
        demo.send_signal(signal.SIGINT)
        assert "Traceback" not in demo.stdout.read()
        assert demo.wait() == 0
    for line in ("generated", "Scanning from", "No alert.", "Round 1: leader site-1", "verified round 1", "Caught"):
        assert line in output
    injection_alerts = [alert for alert in read_alerts(tmp_path) if alert["class"] == "Injection"]
    assert ("site-3", 1) in {(alert["site"], alert["round"]) for alert in injection_alerts}
    wait_until(lambda: not filter_running_processes(descendants))


@pytest.mark.slow
def test_demo_raises_alerts_on_a_table(tmp_path):
    table_path = write_csv(tmp_path / "rows.csv", generate_rows(3000, seed=0))
    with start_command("demo", "--data", table_path, "--out", tmp_path) as demo:
        output = read_until(demo, "  alert  ")
        demo.send_signal(signal.SIGINT)
        output += demo.stdout.read()
        assert demo.wait() == 0
    alerts = read_alerts(tmp_path)
    assert alerts and all(alert["round"] >= 1 for alert in alerts)
    assert alerts[0]["cid"] in output


@pytest.mark.slow
def test_demo_exits_after_the_given_duration():
    assert "Stopped after" in run_command("demo", "--seconds", 0.1)


def test_unreachable_broker_is_reported(closed_port):
    message = run_failing_command("demo", "--broker", f"mqtt://127.0.0.1:{closed_port}")
    assert f"Cannot reach the MQTT broker at 127.0.0.1:{closed_port}" in message
