"""Runs `blockhfl`, and suspends it at the breakpoint named in the file `breakpoint` beside its settings.

The hooks wrap only public methods.
"""

import contextlib
import os
import runpy
import signal
import sys
import threading
from pathlib import Path

_, ROLE, SETTINGS_PATH = sys.argv
BREAKPOINT_PATH = Path(SETTINGS_PATH).with_name("breakpoint")


def suspend_at_breakpoint(breakpoint_name):
    if BREAKPOINT_PATH.exists() and BREAKPOINT_PATH.read_text() == breakpoint_name:
        os.kill(os.getpid(), signal.SIGSTOP)
        threading.Event().wait()


def add_pre_call_hook(target_class, method_name, hook):
    original = getattr(target_class, method_name)

    def call_with_hook(*arguments):
        hook(*arguments)
        return original(*arguments)

    setattr(target_class, method_name, call_with_hook)


def install_gateway_hooks():
    from chain.ethereum.rpc_client import EthereumClient
    from fog_gateway.rounds import messages
    from fog_gateway.rounds.state_machine import RoundStateMachine
    from wire.rpc.client import GatewayClient

    proposed_rounds, seen_peers = set(), set()

    def before_send(_, data):
        match message := messages.decode_message(data):
            case messages.InputOffer():  # It has its agents' updates, and no peer has its input.
                suspend_at_breakpoint("collect")
            case messages.Proposal():  # It is the leader; on the second call, one peer has its proposal.
                suspend_at_breakpoint("propose" if message.round in proposed_rounds else "elect")
                proposed_rounds.clear()
                proposed_rounds.add(message.round)

    def before_receive(_, sender, message, now):
        if sender not in seen_peers:
            seen_peers.add(sender)
            with contextlib.suppress(OSError):
                os.write(1, b'{"event": "peer_seen"}\n')
        if isinstance(message, messages.Attestation):
            suspend_at_breakpoint("attest")

    add_pre_call_hook(GatewayClient, "send_message", before_send)
    add_pre_call_hook(RoundStateMachine, "handle_message", before_receive)
    add_pre_call_hook(EthereumClient, "send_signed_transaction", lambda *_: suspend_at_breakpoint("commit"))


if ROLE == "gateway":
    install_gateway_hooks()
else:
    add_pre_call_hook(
        Path, "replace", lambda _, target: target.name.startswith("installed") and suspend_at_breakpoint("install")
    )
runpy.run_module("tools", run_name="__main__")
