"""The entry point of a node, in a child of the forkserver."""

import os
from pathlib import Path


def run_chaos_node(role, kit_directory, stdin, stdout, clock_path, progress):
    from edge_agent.sensor.row_buffer import RowBuffer
    from tools.processes.node import run_node

    def record_progress(method):
        def call_method(buffer, *arguments):
            result = method(buffer, *arguments)
            progress[:] = buffer.sent_index, buffer.stored_index
            return result

        return call_method

    RowBuffer.take_batch, RowBuffer.handle_ack = map(record_progress, (RowBuffer.take_batch, RowBuffer.handle_ack))
    os.environ["FAKETIME_TIMESTAMP_FILE"] = str(clock_path)
    # The log is a pipe, so that it is complete although the disk is full.
    run_node(role, role, kit_directory / f"{role}.toml", stdin, stdout, Path(f"/proc/self/fd/{stdout.fileno()}"))
