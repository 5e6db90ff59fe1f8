"""dpkt|nfstream METERS CAPTURE...: prints each capture's packets and CPU seconds as a line of JSON.

dpkt decodes as far as TCP or UDP. NFStream makes flows without nDPI or statistics, in METERS processes
(0 selects its default), and counts only IP packets.
"""

import json
import resource
import sys
from contextlib import redirect_stdout


def read_with_dpkt(path: str, _meter_count: int) -> int:
    import dpkt

    decoders_by_link_type = {1: dpkt.ethernet.Ethernet, 113: dpkt.sll.SLL, 276: dpkt.sll2.SLL2}
    packet_count = 0
    with open(path, "rb") as file:  # noqa: PTH123 (pathlib would add to its start-up)
        reader = dpkt.pcap.UniversalReader(file)
        decode_frame = decoders_by_link_type[reader.datalink()]
        for _, frame in reader:
            decode_frame(frame)
            packet_count += 1
    return packet_count


def read_with_nfstream(path: str, meter_count: int) -> int:
    import nfstream

    with redirect_stdout(sys.stderr):  # NFStream prints warnings to standard output.
        flows = nfstream.NFStreamer(path, n_meters=meter_count, n_dissections=0)
        return sum(flow.bidirectional_packets for flow in flows)


def get_cpu_seconds() -> float:
    return sum(sum(resource.getrusage(target)[:2]) for target in (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))


def main(peer: str, meter_count: str, *paths: str) -> None:
    for path in paths:
        start = get_cpu_seconds()
        packet_count = {"dpkt": read_with_dpkt, "nfstream": read_with_nfstream}[peer](path, int(meter_count))
        print(json.dumps([packet_count, get_cpu_seconds() - start]), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
