"""Column names of the data sets that are published without a header row."""

import re
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

_KDD_COLUMNS = """
    duration protocol_type service flag src_bytes dst_bytes land wrong_fragment urgent hot num_failed_logins logged_in
    num_compromised root_shell su_attempted num_root num_file_creations num_shells num_access_files num_outbound_cmds
    is_host_login is_guest_login count srv_count serror_rate srv_serror_rate rerror_rate srv_rerror_rate same_srv_rate
    diff_srv_rate srv_diff_host_rate dst_host_count dst_host_srv_count dst_host_same_srv_rate dst_host_diff_srv_rate
    dst_host_same_src_port_rate dst_host_srv_diff_host_rate dst_host_serror_rate dst_host_srv_serror_rate
    dst_host_rerror_rate dst_host_srv_rerror_rate class
    """
_UNSW_NB15_COLUMNS = """
    srcip sport dstip dsport proto state dur sbytes dbytes sttl dttl sloss dloss service sload dload spkts dpkts swin
    dwin stcpb dtcpb smeansz dmeansz trans_depth res_bdy_len sjit djit stime ltime sintpkt dintpkt tcprtt synack ackdat
    is_sm_ips_ports ct_state_ttl ct_flw_http_mthd is_ftp_login ct_ftp_cmd ct_srv_src ct_srv_dst ct_dst_ltm ct_src_ltm
    ct_src_dport_ltm ct_dst_sport_ltm ct_dst_src_ltm attack_cat label
    """
_BOT_IOT_COLUMNS = """
    pkseqid stime flgs proto saddr sport daddr dport pkts bytes state ltime seq dur mean stddev smac dmac sum min max
    soui doui sco dco spkts dpkts sbytes dbytes rate srate drate attack category subcategory
    """
_ADDRESS = r"(\d{1,3}\.){3}\d{1,3}|[0-9a-f]*:[0-9a-f:]+"
_KDD_PATTERNS = {"protocol_type": "tcp|udp|icmp", "flag": "sf|s[0-3h]|rej|rst[or]|rstos0|oth", "class": "[a-z_2]+[.]?"}
# The names that copies of NSL-KDD with a header give to its last column.
_KDD_DIFFICULTY_COLUMNS = ("difficulty", "difficulty_level", "level", "last_flag", "success_pred")


class _PublishedHeader(NamedTuple):
    names: Sequence[str]
    patterns: Mapping[str, str]  # of the cells that identify the data set, by column


_HEADERS = (
    _PublishedHeader(_KDD_COLUMNS.split(), _KDD_PATTERNS),
    _PublishedHeader([*_KDD_COLUMNS.split(), "difficulty"], _KDD_PATTERNS),
    _PublishedHeader(_UNSW_NB15_COLUMNS.split(), {"srcip": _ADDRESS, "dstip": _ADDRESS, "label": "[01]"}),
    _PublishedHeader(_BOT_IOT_COLUMNS.split(), {"saddr": _ADDRESS, "daddr": _ADDRESS, "attack": "[01]"}),
)


def find_published_header(row: Sequence[str]) -> Sequence[str]:
    """Return the column names if `row` is a data row of KDD Cup 1999, NSL-KDD, UNSW-NB15 or Bot-IoT, or else none."""
    for names, patterns in _HEADERS:
        if len(names) == len(row) and all(
            re.fullmatch(pattern, row[names.index(name)].strip().lower()) for name, pattern in patterns.items()
        ):
            return names
    return ()


def is_kdd_difficulty_column(name: str, columns: Collection[str]) -> bool:
    """NSL-KDD's last column counts the classifiers that predicted the row's label, so it is not a feature."""
    return name in _KDD_DIFFICULTY_COLUMNS and "dst_host_srv_rerror_rate" in columns
