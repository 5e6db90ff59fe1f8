"""Maps a class name to a MITRE ATT&CK (Enterprise) technique. Users name their own classes, so keywords match."""

import re
from functools import lru_cache
from typing import NamedTuple


class Technique(NamedTuple):
    id: str
    name: str
    tactic_id: str
    tactic_name: str


SERVICE_DISCOVERY = Technique("T1046", "Network_Service_Discovery", "TA0007", "Discovery")
DENIAL_OF_SERVICE = Technique("T1498", "Network_Denial_of_Service", "TA0040", "Impact")
BRUTE_FORCE = Technique("T1110", "Brute_Force", "TA0006", "Credential_Access")
ADVERSARY_IN_THE_MIDDLE = Technique("T1557", "Adversary_in_the_Middle", "TA0006", "Credential_Access")
APPLICATION_EXPLOIT = Technique("T1190", "Exploit_Public_Facing_Application", "TA0001", "Initial_Access")
COMMAND_AND_CONTROL = Technique("T1071", "Application_Layer_Protocol", "TA0011", "Command_And_Control")

_TECHNIQUE_BY_PATTERN = {
    r"(?<![a-z])d?dos|flood": DENIAL_OF_SERVICE,
    r"scan|fingerprint": SERVICE_DISCOVERY,
    r"brute|password": BRUTE_FORCE,
    r"mitm|poison": ADVERSARY_IN_THE_MIDDLE,
    r"injection|xss|uploading": APPLICATION_EXPLOIT,
    r"malware|backdoor": COMMAND_AND_CONTROL,
}


@lru_cache
def find_technique(attack_class: str) -> Technique | None:
    """Return the technique of `attack_class`, or None if its name has no known keyword."""
    name = attack_class.lower()
    return next((technique for pattern, technique in _TECHNIQUE_BY_PATTERN.items() if re.search(pattern, name)), None)
