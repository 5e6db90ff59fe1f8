"""Generate the fixtures in this directory. It runs only against commit f592873; see README.md."""

import getpass
import hashlib
import json
import os
import shutil
import sqlite3
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path
from unittest.mock import patch

import click
import msgspec
import numpy as np
import paho.mqtt.client as paho
import requests
from click.testing import CliRunner

from chain.cid import cid_of
from chain.errors import Unreachable
from chain.manifest import Exclusion, Input, Manifest
from edge_agent.sensor.settings import SensorSettings
from edge_agent.settings import AgentSettings
from fog_gateway import messages
from fog_gateway.fleet.authority import Authority, Holder, pem, term_of
from fog_gateway.fleet.keys import kept
from fog_gateway.settings import GatewaySettings
from fog_gateway.site.history import History
from models import update as model_update
from models.model import Model
from tools import embedded_chain
from tools.cli import blockhfl
from tools.federation.attack_study import Study
from tools.fleet.members import Fleet
from tools.ports import reserved_port
from tools.report.comparison import Sweep
from tools.report.record import Report
from tools.traffic import ATTACKS, attack, site
from wire import batch, events, packets
from wire import gateway_pb2 as pb
from wire.tls import Identity
from wire.verdicts import Answer, Request

OUTPUT = Path(sys.argv[1]).absolute()
COMMAND = [sys.executable, "-P", "-m", "tools"]
GATEWAY, AGENT, SENSOR = (Path("owner/kits") / name for name in ("north", "pi", "door"))


def write_file(name, content):
    path = OUTPUT / name
    path.parent.mkdir(parents=True, exist_ok=True)
    is_bytes = isinstance(content, bytes)
    path.write_bytes(content if is_bytes else json.dumps(content, indent=1).encode() + b"\n")


def run_command(arguments, check=True):
    result = CliRunner().invoke(blockhfl, arguments, catch_exceptions=False)
    print(time.strftime("%X"), arguments, result.output[-500:], flush=True)
    assert result.exit_code == 0 or not check
    return result.stdout


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not (value := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.1)
    return value


@contextmanager
def start_process(command, **options):
    with subprocess.Popen(command, **options) as process:
        try:
            yield process
        finally:
            process.terminate()


def generate_public_names():
    def describe_command(info):
        return {
            "params": [
                {key: value for key, value in parameter.items() if key in ("opts", "param_type_name")}
                | {"type": {"choices": list(parameter["type"].get("choices", ()))}}
                for parameter in info["params"]
            ],
            "commands": {name: describe_command(child) for name, child in info.get("commands", {}).items()},
        }

    write_file("names/commands.json", describe_command(click.Context(blockhfl).to_info_dict()["command"]))
    types = {"agent": AgentSettings, "gateway": GatewaySettings, "sensor": SensorSettings, "fleet": Fleet}
    schemas = {
        role: msgspec.json.schema(kind, schema_hook=lambda _: {"type": "string"})
        for role, kind in types.items()
    }
    write_file("names/settings.json", schemas)
    reports = {"report": Report, "sweep": Sweep, "attacks": Study}
    write_file("names/reports.json", {name: msgspec.json.schema(kind) for name, kind in reports.items()})
    write_file("names/gateway.descriptor", pb.DESCRIPTOR.serialized_pb)
    attacks = {
        name: [kind.label, hashlib.sha256(attack(name, seconds=5, seed=1).to_bytes()).hexdigest()]
        for name, kind in ATTACKS.items()
    }
    write_file("names/attacks.json", attacks)
    scan = attack("syn_scan", attacker="192.168.1.66", target="192.168.1.3", start=10, seed=1)
    print("documented example", hashlib.sha256(site(seed=1, seconds=60).merged(scan).to_bytes()).hexdigest())


def generate_messages():
    values = np.array([[60, 0.5], [1500, -2]], np.float32)
    records = np.zeros(2, packets.PACKET)
    records["time"] = 1_700_000_000_000_000_001, 1_700_000_000_000_000_002
    records["source"] = list(packets.address_bytes("192.0.2.66"))
    records["destination"] = list(packets.address_bytes("2001:db8::3"))
    records["source_port"], records["destination_port"] = 40000, 1883
    records["ether_type"], records["protocol"] = 0x0800, 6
    records["source_mac"] = 2, 0, 0, 0, 0, 66, 0, 0
    write_file("mqtt/batch.bin", batch.encode(7, 300, ["size", "rate"], values))
    write_file("mqtt/batch_with_packets.bin", batch.encode(7, 300, ["size", "rate"], values, records))
    write_file("mqtt/row.json", b'{"tcp.flags":2,"tcp.len":0}')

    manifest, update, address = cid_of(b"manifest"), cid_of(b"update"), "0x" + "ab" * 20
    signature = bytes(range(65))
    claim = Input(address, 3, manifest, update, 2, signature, (Exclusion("pi", "harms-parent"),), 1)
    peer_messages = {
        "status": messages.Status(3, (address,), True),
        "offer": messages.Offer(3, claim, b"update"),
        "proposal": messages.Proposal(3, b"manifest", (b"update",)),
        "lack": messages.Lack(3, manifest, (update,)),
        "attestation": messages.Attestation(3, manifest, signature),
        "landed": messages.Landed(3),
    }
    for name, message in peer_messages.items():
        write_file(f"peer/{name}.bin", messages.encode(message))
    grpc_messages = [
        pb.WatchRequest(),
        pb.View(
            certificate=b"certificate", roster=b"roster", accepting=True, open=True, newest_roster=b"new"
        ),
        pb.Update(round=3, parent="parent", data=b"update"),
        pb.FetchRequest(cid="cid"),
        pb.Content(data=b"content"),
        pb.Received(),
        pb.HelloRequest(),
        pb.Greeting(time=1_700_000_000.5),
        pb.Listing(serial=4, data=b"directory"),
    ]
    for message in grpc_messages:
        write_file(f"grpc/{message.DESCRIPTOR.name}.bin", message.SerializeToString())
    common = {"node": "pi", "time": 1_700_000_000.5}
    stdout_events = {
        "listening": events.Listening(**common),
        "trained": events.Trained(3, 500, 0.25, 4096, **common),
        "failed": events.Failed(3, "disk full", **common),
        "committed": events.Committed(3, "0x1234", 90000, 0.5, **common),
        "installed": events.Installed(3, "cid", **common),
    }
    for name, event in stdout_events.items():
        write_file(f"events/{name}.json", msgspec.json.encode(event) + b"\n")


def write_capture(name, capture, frame_count, epoch=1_700_000_000):
    type(capture)(capture.frames[:frame_count]).write(Path(name), epoch)


def generate_run():
    write_capture("normal.pcap", site(seed=3), 300)
    write_capture("scan.pcap", attack("syn_scan", seed=1).only("Scanning"), 150)
    run_command("extract scan.pcap -o scan.csv")
    write_file("names/columns.csv", Path("scan.csv").read_bytes().splitlines(keepends=True)[0])
    data = "normal.pcap=Normal scan.pcap=Scanning"
    run_command(f"federate {data} --gateways 2 --agents 2 --rounds 2 --epochs 20 --alpha 100 --in-process")
    write_file("names/evaluate.json", run_command(f"evaluate run/model.safetensors {data} --json").encode())
    for name in ("normal.pcap", "scan.pcap"):
        write_file(f"traffic/{name}", Path(name).read_bytes())
    shutil.copytree("run", OUTPUT / "run", dirs_exist_ok=True)


def generate_quantized_update():
    spec = Model.read(Path("run/model.safetensors")).spec
    claim = Manifest.from_bytes(
        Path(
            "run/blocks", json.loads(Path("run/rounds/1.json").read_bytes())["head"]["manifest"]
        ).read_bytes()
    ).inputs[0]
    weights = model_update.unpack(Path("run/blocks", claim.update).read_bytes(), spec)
    write_file("experiments/quantized_update.safetensors", model_update.pack(weights, quantize=True))


def generate_experiments():
    lines = [
        f"{1 + index % 7 + 100 * (index % 2)},{index % 5},{('Normal', 'Flood')[index % 2]}\n"
        for index in range(200)
    ]
    lines = [f"{index * 37 % 101},{line}" for index, line in enumerate(lines)]
    Path("table.csv").write_text("ttl,size,flags,Attack_type\n" + "".join(lines))
    write_file("traffic/table.csv", Path("table.csv").read_bytes())
    options = "table.csv --gateways 2 --rounds 1 --epochs 1 --alpha 100"
    run_command(f"sweep {options} --agents 2 --seeds 0")
    run_command(f"attacks {options} --agents 4 --attackers 1 --seeds 0")
    run_command(f"federate {options} --agents 2 --in-process --preset paper --no-baselines --out cnn")
    write_file("experiments/sweep.json", Path("sweep/sweep.json").read_bytes())
    write_file("experiments/attacks.json", Path("attacks/attacks.json").read_bytes())
    write_file("experiments/cnn.safetensors", Path("cnn/model.safetensors").read_bytes())


def generate_fleet():
    transactions, answer = [], embedded_chain._Server.answer

    def record_transaction(server, body):
        reply, request = answer(server, body), json.loads(body)
        if request["method"].startswith("eth_send") and "result" in reply:
            transactions.append({"method": request["method"], "params": request["params"]})
        return reply

    with patch.object(embedded_chain._Server, "answer", record_transaction), ExitStack() as stack:
        chain = stack.enter_context(embedded_chain.serve())
        ports = [stack.enter_context(reserved_port()) for _ in range(6)]
        run_fleet(chain, *(f"127.0.0.1:{port}" for port in ports))
        with patch("chain.registry.Registry.set_roster", side_effect=Unreachable), suppress(Unreachable):
            run_command("rotate --fleet owner --back-to 1")
    write_file("chain/transactions.json", transactions)
    write_file(
        "chain/Registry.json",
        Path(embedded_chain.__file__).parents[1].joinpath("contracts/Registry.json").read_bytes(),
    )

    history = History(GATEWAY / "north-state/history.sqlite")
    write_file("api/incidents.json", history.incidents().model_dump(mode="json"))
    write_file("api/rounds.json", history.rounds().model_dump(mode="json"))
    write_file("api/devices.json", [device.model_dump(mode="json") for device in history.devices()])
    history.close()
    with closing(sqlite3.connect(AGENT / "state/labels.sqlite")) as database, database:
        database.execute("UPDATE labels SET about = replace(about, ?, '')", [f"{Path.cwd()}/"])
    for path in Path("owner").rglob("*.sqlite"):
        with closing(sqlite3.connect(path)) as database:
            database.execute("VACUUM")  # Also checkpoints the write-ahead log.
    for path in Path("owner").rglob("*.toml"):
        path.write_text(path.read_text().replace(f"{Path.cwd()}/", ""))
    for name in ("owner", "store"):
        shutil.copytree(
            name, OUTPUT / name, dirs_exist_ok=True, ignore=shutil.ignore_patterns("*.db", "*.loads")
        )


def run_fleet(chain, dial, http, broker, agent_http, sensor_http, witness):
    def run_owner_command(arguments):
        return run_command(f"{arguments} --fleet owner")

    def request_api(path, body=None):
        token = (GATEWAY / "north-state/api.token").read_text().strip()
        method, headers = "POST" if body else "GET", {"Authorization": f"Bearer {token}"}
        return requests.request(method, f"http://{http}{path}", json=body, headers=headers, timeout=30)

    def save_metrics(role, address, token_path):
        headers = {"Authorization": f"Bearer {token_path.read_text().strip()}"}
        text = requests.get(f"http://{address}/metrics", headers=headers, timeout=30).text
        lines = [line for line in text.splitlines(keepends=True) if "blockhfl_" in line]
        write_file(f"names/{role}.metrics", "".join(lines).encode())

    def append_text(path, text):
        path.write_text(path.read_text() + text)

    def get_payloads(kind, name):
        return [payload for topic, payload in received if topic == f"blockhfl/north/{kind}/{name}"]

    def wait_for_status(condition):
        return wait_until(lambda: [p for p in get_payloads("status", "pi") if condition(json.loads(p))])[-1]

    def stream_capture(capture, frame_count):
        sensor.stdin.write(type(capture)(capture.frames[:frame_count]).records())
        sensor.stdin.flush()

    run_owner_command(
        f"init --chain {chain} --ipfs store --fund --from run --site north={dial},http={http},broker={broker}"
    )
    run_owner_command("enroll agent pi --site north --ip 192.0.2.11 --sensors door --offline")
    run_owner_command("enroll sensor door --site north --ip 192.0.2.21 --interface absent0 --offline")
    run_owner_command("enroll reader siem --site north --offline")
    append_text(GATEWAY / "gateway.toml", "\n[timing]\ninterval = 0\npoll = 0.2\n")
    append_text(SENSOR / "sensor.toml", f'\n[http]\nlisten = "{sensor_http}"\n')
    append_text(
        AGENT / "agent.toml",
        f'\n[http]\nlisten = "{agent_http}"\n\n[training]\nrounds = 1\n\n'
        '[[alerts.mute]]\naddress = "192.168.1.96/28"\nport = 8000\nclass = "Scanning"\n',
    )
    configuration = (GATEWAY / "broker/mosquitto.conf").read_text()
    Path("mosquitto.conf").write_text(f"{configuration}user {getpass.getuser()}\n")
    mosquitto = [
        shutil.which("mosquitto", path="/usr/sbin:/usr/bin"),
        "-c",
        Path("mosquitto.conf").absolute(),
    ]

    received, client = [], paho.Client(paho.CallbackAPIVersion.VERSION2)
    client.tls_set(*(f"owner/kits/siem/{name}" for name in ("authority.pem", "tls.pem", "tls.key")))
    client.on_message = lambda _client, _data, message: received.append((message.topic, message.payload))
    client.on_connect = lambda *_: client.subscribe(
        [(f"blockhfl/north/{kind}/+", 1) for kind in ("alerts", "status")]
    )
    host, port = broker.split(":")
    client.connect_async(host, int(port))
    with ExitStack() as stack:
        broker_process = stack.enter_context(start_process(mosquitto, cwd=GATEWAY / "broker"))
        stack.enter_context(start_process([*COMMAND, "gateway"], cwd=GATEWAY))
        stack.enter_context(start_process([*COMMAND, "agent"], cwd=AGENT))
        sensor = stack.enter_context(
            start_process(
                [*COMMAND, "sensor", "--read", "-", "--interface", ""], cwd=SENSOR, stdin=subprocess.PIPE
            )
        )
        sensor.stdin.write(site(seed=3).header())
        client.loop_start()
        stack.callback(client.loop_stop)
        wait_for_status(lambda status: status.get("round") == 0)

        stream_capture(site(seed=3), 300)
        for index in range(3):
            scan = attack(
                "syn_scan", f"192.168.1.{66 + index}", f"192.168.1.{3 + index}", 100 * (index + 1), seed=1
            )
            stream_capture(scan.only("Scanning"), 60)
        wait_for_status(lambda status: status.get("scored") == 480)

        def get_incident_ids():
            ids = {item["source"]: item["id"] for item in request_api("/api/incidents").json()["items"]}
            return {"192.168.1.66", "192.168.1.67", "192.168.1.68"} <= ids.keys() and ids

        wait_until((GATEWAY / "north-state/api.token").exists)
        ids = wait_until(get_incident_ids)
        time.sleep(12)  # The agent writes recent rows to disk in batches.
        request_api(f"/api/incidents/{ids['192.168.1.66']}/verdict", {"kind": "confirm"})
        write_file("mqtt/agent_status.json", wait_for_status(lambda status: status.get("verdicts")))
        request_api(f"/api/incidents/{ids['192.168.1.67']}/verdict", {"kind": "dismiss"})
        label = f"label --settings {AGENT}/agent.toml"
        wait_until(lambda: "dismissed" in run_command(f"{label} list"))
        run_command(f"{label} clean --from 2023-11-14T22:13:20Z --to 2023-11-14T22:14:30Z --baseline")
        run_command(f"{label} import scan.pcap --class Scanning")
        wait_for_status(lambda status: (status.get("round") or 0) >= 1)
        time.sleep(8)  # Lets the rounds that the later labels opened commit.

        write_file("mqtt/alert.json", next(p for p in get_payloads("alerts", "pi") if b'"192.168.1.66"' in p))
        write_file("mqtt/sensor_status.json", get_payloads("status", "door")[-1])
        for role, kit in (("gateway", GATEWAY), ("agent", AGENT), ("sensor", SENSOR)):
            report = run_command(f"doctor {kit}/{role}.toml --json --seconds 1", check=False)
            write_file(f"names/doctor_{role}.json", report.replace(f"{Path.cwd()}/", "").encode())
        write_file("names/openapi.json", request_api("/openapi.json").json())
        save_metrics("gateway", http, GATEWAY / "north-state/api.token")
        save_metrics("agent", agent_http, AGENT / "state/api.token")
        save_metrics("sensor", sensor_http, SENSOR / "api.token")

        run_owner_command(f"enroll witness south={witness} --offline")
        run_owner_command("revoke south")
        run_owner_command("rotate")
        wait_for_status(lambda status: status.get("epoch") == 4)
        time.sleep(3)

        # An alert raised without a broker stays in the outbox. An incident ends when the agent stops.
        stream_capture(attack("syn_scan", "192.168.1.70", "192.168.1.9", 500, seed=1).only("Scanning"), 60)
        wait_for_status(lambda status: status.get("scored") == 540)
        time.sleep(1)
        sensor.stdin.close()
        sensor.wait()
        broker_process.terminate()
        broker_process.wait()
        time.sleep(1)


def generate_renewal():
    """The payloads that only the agent may subscribe to, from the encoders that the gateway uses."""
    write_file(
        "mqtt/verdict_request.json",
        msgspec.json.encode(Request("abc-123", 1_700_000_000.5, "correct", "Scanning")),
    )
    write_file(
        "mqtt/verdict_answer.json", msgspec.json.encode(Answer("abc-123", 1_700_000_000.5, True, "Label 1"))
    )
    authority = Authority.kept(OUTPUT / GATEWAY / "site-authority.key", "north")
    holder = Holder.node(Identity("agent", "pi", "north"), kept(OUTPUT / AGENT / "tls.key").public_key())
    write_file("mqtt/renewal.pem", pem(authority.certify(holder, term_of(time.time()) + 1)))


if __name__ == "__main__":
    os.chdir(tempfile.mkdtemp())
    print(Path.cwd())
    if (OUTPUT / "run").exists():
        shutil.copytree(OUTPUT / "run", "run")
        shutil.copytree(OUTPUT / "traffic", ".", dirs_exist_ok=True)
    for stage in sys.argv[2:] or [
        "public_names",
        "messages",
        "run",
        "quantized_update",
        "experiments",
        "fleet",
        "renewal",
    ]:
        globals()[f"generate_{stage}"]()
