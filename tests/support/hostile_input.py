"""Every decoder of untrusted bytes, with a valid sample, and oversized or expanding inputs.

`python -m tests.support.hostile_input` passes each input to each decoder, under memory and CPU time limits.
"""

import json
import resource

import msgspec
import numpy as np
import psutil
from msgspec.structs import replace

from chain.errors import RejectedError
from chain.records.certificate import Certificate
from chain.records.manifest import Manifest, SignedInput
from chain.records.roster import Roster
from edge_agent.settings import DownloadLimits
from edge_agent.updater.updater import decode_record
from fog_gateway.rounds import messages
from models import tensor_file
from models.aggregation import update_file
from models.errors import DataError
from models.model import MAX_MODEL_BYTES, Model
from models.rows import LabeledRows
from models.weights import Weights
from tests.support import fixtures

EXPECTED_ERRORS = (DataError, RejectedError)
MEMORY_HEADROOM_BYTES = 512 << 20
CPU_LIMIT_SECONDS = 30


def build_decoders():
    """Return {name: (decoder, valid sample)}."""
    tensors = {name: tensor + 1 for name, tensor in fixtures.GENESIS_MODEL.weights.tensors.items()}
    update = Weights(tensors | {"embedding": np.ones((2, 64), np.float32)}, np.array([1, 7], np.int32))
    cid = "bafkrei" + "a" * 52
    signed_input = SignedInput.create_signed(fixtures.ANCHOR, fixtures.GATEWAY_KEYS[0], 1, cid, cid, 2)
    manifest = replace(
        Manifest(1, cid, "merged", signed_input.gateway, cid, cid, 9, 8, 8), inputs=(signed_input,), scores=(7,)
    )
    peer_messages = {
        "status": messages.RoundStatus(1, (signed_input.gateway,)),
        "offer": messages.InputOffer(1, signed_input, b"update"),
        "proposal": messages.Proposal(1, b"manifest", (b"a", b"")),
        "attestation": messages.Attestation(1, cid, signed_input.signature),
    }
    records = {
        "certificate": fixtures.make_certificate(manifest.to_head(1), fixtures.GATEWAY_KEYS[:2]),
        "roster": fixtures.make_roster(),
    }
    return {
        "model": (Model.from_bytes, fixtures.GENESIS_MODEL.apply_update(update).to_bytes()),
        "update": (
            lambda data: update_file.decode_update(data, fixtures.GENESIS_MODEL.spec),
            update_file.encode_update(update, quantize=True),
        ),
        "rows": (LabeledRows.from_bytes, fixtures.make_rows(6).to_bytes()),
        "manifest": (Manifest.from_bytes, manifest.to_bytes()),
        "certificate": (
            lambda data: decode_record(data, Certificate, DownloadLimits()),
            msgspec.json.encode(records["certificate"]),
        ),
        "roster": (lambda data: decode_record(data, Roster, DownloadLimits()), msgspec.json.encode(records["roster"])),
        **{
            name: (messages.decode_message, messages.encode_message(message)) for name, message in peer_messages.items()
        },
    }


def split_tensor_file(data):
    """Return a tensor file's header and body."""
    end = 8 + int.from_bytes(data[:8], "little")
    return json.loads(data[8:end]), data[end:]


def build_tensor_file(header, body=b""):
    text = header if isinstance(header, bytes) else json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text + body


def generate_oversized_inputs(samples):
    size_bytes = MAX_MODEL_BYTES - (1 << 16)
    yield "zeros", bytes(80 << 20)
    yield "header of 2^63 bytes", (1 << 63).to_bytes(8, "little") + b"{}"
    yield "huge header", build_tensor_file(b'{"a":[' + b"[]," * (size_bytes // 3) + b"[]]}")
    yield "deep header", build_tensor_file(b'{"a":{"b":' + b"[" * 500_000)
    yield "deep JSON", b'{"a":' + b"[" * 16_000
    yield "wide JSON", b'{"version":1,"signatures":[' + b'"",' * (size_bytes // 3) + b'""]}'
    for name in ("model", "update", "rows"):
        metadata = {"__metadata__": split_tensor_file(samples[name])[0]["__metadata__"]}

        def build_file(metadata=metadata, **tensors):
            header, end = dict(metadata), 0
            for key, (dtype, shape, byte_count) in tensors.items():
                header[key] = {"dtype": dtype, "shape": shape, "data_offsets": [end, end := end + byte_count]}
            return build_tensor_file(header, bytes(min(end, MAX_MODEL_BYTES)))

        yield f"{name} that declares a terabyte", build_file(x=("F32", [1 << 38], 1 << 40))
        yield f"{name} of huge empty tensors", build_file(x=("F32", [0, 1 << 62, 1 << 62], 0), y=("I32", [0], 0))
        yield (
            f"{name} of many tensors",
            build_file(**{f"t{index}": ("U8", [0], 0) for index in range(tensor_file.MAX_TENSORS * 200)}),
        )
        yield (
            f"{name} of steps of steps",
            build_file(**{"a" + ".step" * index: ("I8", [1, 1], 1) for index in range(3)}),
        )
        for dtype, byte_count in [("F32", 4), ("F64", 8)]:
            yield (
                f"{name} of bytes that widen",
                build_file(a=("I8", [1, size_bytes], size_bytes), **{"a.step": (dtype, [1, 1], byte_count)}),
            )
    for message_type, field, item in [("status", "holds", b"\xa2ab"), ("proposal", "updates", b"\xc4\x02ab")]:
        prefix = msgspec.msgpack.encode({"type": message_type, "round": 1, field: None})[:-1]
        count = size_bytes // len(item)
        yield f"{message_type} of millions", prefix + b"\xdd" + count.to_bytes(4) + item * count
        yield f"{message_type} that declares billions", prefix + b"\xdd\xff\xff\xff\xff"
    yield "deep MessagePack", b"\x81\xa1x" + b"\x91" * size_bytes


def main():
    decoders = build_decoders()
    memory_limit = psutil.Process().memory_info().vms + MEMORY_HEADROOM_BYTES
    resource.setrlimit(resource.RLIMIT_AS, (memory_limit, memory_limit))
    resource.setrlimit(resource.RLIMIT_CPU, (CPU_LIMIT_SECONDS, CPU_LIMIT_SECONDS))
    rejected_count = 0
    for description, data in generate_oversized_inputs({name: sample for name, (_, sample) in decoders.items()}):
        for name, (decode, _) in decoders.items():
            try:
                decode(data)
            except EXPECTED_ERRORS as error:
                assert len(str(error)) < 1000, (name, description)
                rejected_count += 1
            else:
                raise AssertionError(f"the {name} decoder accepted: {description}")
    print(rejected_count)


if __name__ == "__main__":
    main()
