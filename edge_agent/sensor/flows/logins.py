"""Counts a client's login attempts at one service, on any port.

A device with a stale password repeats one credential, and a guesser varies it. Credentials are compared by hash where
they are in clear text, and otherwise by the lengths of successive attempts.
"""

from edge_agent.sensor.codes import AppProtocol, LoginEvent, SenderRole
from edge_agent.sensor.flows.endpoints import Endpoints
from edge_agent.sensor.flows.tables import (
    MAX_REPORTED_COUNT,
    MEDIUM_DECAY_SECONDS,
    TEN_MINUTE_DECAY_SECONDS,
    UNANSWERED,
    CounterKind,
    FlowTables,
    add_count,
    add_member,
    clip_count,
    hash_pair,
    lookup_service,
)
from edge_agent.sensor.hash_table import StructuredRecord
from models.kernels.decorators import compile_inline

# The outcome of a login is encrypted, and the parser reports one attempt for each connection.
_ENCRYPTED_PROTOCOLS = (AppProtocol.SSH.value, AppProtocol.RDP.value)
_MAX_CREDENTIAL_LENGTH_CHANGE = 32  # a larger change is a different request
_GUESSES_PER_SUCCESS = 3.0  # subtracted, since a user may mistype a password
_MIN_SESSION_BYTES = 10_000  # from the server; a key exchange and rejected attempts take fewer
_MIN_KEY_EXCHANGE_BYTES = 200
# The lengths of SSH's encrypted SERVICE_REQUEST and SERVICE_ACCEPT messages, for any cipher.
_MIN_SERVICE_MESSAGE_BYTES, _MAX_SERVICE_MESSAGE_BYTES = 32, 100
_NEW_KEYS_BYTES, _CIPHER_BLOCK_BYTES = 16, 16


@compile_inline
def track_login(
    tables: FlowTables,
    flow: StructuredRecord,
    detail: StructuredRecord,
    row: StructuredRecord,
    to_server: Endpoints,
    now: float,
) -> None:
    """Count the row's login event, if it has one, and write the login columns if that is an attempt."""
    event = int(row.app_login)
    key = hash_pair(to_server.source, to_server.destination_endpoint)
    if flow.has_encrypted_login and not event:
        had_service_message = flow.service_message_bytes != 0
        if _shows_encrypted_success(flow, detail, row):
            event, flow.has_encrypted_login = LoginEvent.SUCCESS.value, 0
        elif flow.service_message_bytes and not had_service_message:
            # An SSH session counts from its authentication, which a monitor's check of the banner does not reach.
            add_count(tables, CounterKind.LOGIN_SESSIONS.value, key, 1.0, TEN_MINUTE_DECAY_SECONDS, now)
    if not event:
        return
    attempts = failures = guesses = sessions = 0.0
    if event == LoginEvent.SUCCESS.value:
        attempts = guesses = sessions = -_GUESSES_PER_SUCCESS
        failures = -1.0
        add_count(tables, CounterKind.LOGIN_SUCCESSES.value, key, 1.0, MEDIUM_DECAY_SECONDS, now)
    elif event == LoginEvent.FAILURE.value:
        failures, guesses = 1.0, 1.0 if flow.has_new_credential else 0.0
        flow.has_new_credential = 0
    elif int(row.app_protocol) in _ENCRYPTED_PROTOCOLS:
        attempts, sessions = 1.0, 0.0 if row.app_protocol == AppProtocol.SSH.value else 1.0
        flow.has_encrypted_login, flow.small_payload_count, flow.service_message_bytes = 1, 0, 0
    else:
        service = lookup_service(tables, to_server.source, to_server.destination_endpoint, now)
        length = min(int(detail.payload_length), MAX_REPORTED_COUNT)
        flow.has_new_credential = 0 < abs(length - int(service.attempt_length)) <= _MAX_CREDENTIAL_LENGTH_CHANGE
        service.attempt_length = length
        # An MQTT password is often a token that changes with each connection, so a new hash is no evidence.
        if detail.credential_hash and row.app_protocol != AppProtocol.MQTT.value:
            member, flow.has_new_credential = hash_pair(key, detail.credential_hash), 0
            guesses = add_member(tables, CounterKind.LOGIN_GUESSES.value, member, TEN_MINUTE_DECAY_SECONDS, now)
        # A VNC response has a fixed length, and differs for each challenge.
        sessions = 1.0 if row.app_protocol == AppProtocol.VNC.value else 0.0
    attempts = add_count(tables, CounterKind.LOGIN_ATTEMPTS.value, key, attempts, MEDIUM_DECAY_SECONDS, now)
    failures = add_count(tables, CounterKind.LOGIN_FAILURES.value, key, failures, MEDIUM_DECAY_SECONDS, now)
    guesses = add_count(tables, CounterKind.LOGIN_GUESSES.value, key, guesses, TEN_MINUTE_DECAY_SECONDS, now)
    sessions = add_count(tables, CounterKind.LOGIN_SESSIONS.value, key, sessions, TEN_MINUTE_DECAY_SECONDS, now)
    if event == LoginEvent.ATTEMPT.value:
        row.login_attempts, row.login_failures = clip_count(attempts), clip_count(failures)
        row.login_guesses, row.login_sessions = clip_count(guesses), clip_count(sessions)


@compile_inline
def _shows_encrypted_success(flow: StructuredRecord, detail: StructuredRecord, row: StructuredRecord) -> bool:
    """Return whether the size of this payload shows that the flow's SSH or RDP login succeeded.

    SSH's USERAUTH_SUCCESS and CHANNEL_CLOSE are a cipher block shorter than the first encrypted message, and no
    message of a failed login is. The client's messages are used only if the server's are not captured.
    """
    if flow.payload_bytes[1] >= _MIN_SESSION_BYTES:
        return True
    length, is_client = int(detail.payload_length), row.flow_role == SenderRole.CLIENT.value
    earlier_bytes = flow.payload_bytes[0 if is_client else 1] - length
    if row.app_protocol != AppProtocol.SSH.value or earlier_bytes < _MIN_KEY_EXCHANGE_BYTES:
        return False
    if is_client and flow.state != UNANSWERED:
        return False
    if flow.service_message_bytes:
        return bool(_NEW_KEYS_BYTES < length <= flow.service_message_bytes - _CIPHER_BLOCK_BYTES)
    if _MIN_SERVICE_MESSAGE_BYTES <= length <= _MAX_SERVICE_MESSAGE_BYTES:
        flow.small_payload_count += 1
        # The client's first small payload is its key share.
        if not is_client or flow.small_payload_count > 1:
            flow.service_message_bytes = length
    return False


@compile_inline
def write_login_successes(tables: FlowTables, row: StructuredRecord, service_key: int, now: float) -> None:
    kind = CounterKind.LOGIN_SUCCESSES.value
    row.login_successes = clip_count(add_count(tables, kind, service_key, 0.0, MEDIUM_DECAY_SECONDS, now))
