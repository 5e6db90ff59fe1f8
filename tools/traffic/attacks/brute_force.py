"""Password guessing."""

import base64
from collections.abc import Iterator, Sequence
from itertools import batched

from tools.traffic import messages
from tools.traffic.attacks.pacing import generate_paced_times
from tools.traffic.builder import TcpConnection, TrafficBuilder
from tools.traffic.headers import Host
from tools.traffic.protocols import http, logins

_USERS = ("root", "admin", "user", "test", "guest", "pi", "support")
_HELD_OUT_PORTS = range(50000, 60000)


def add_mqtt_guessing(builder: TrafficBuilder, attacker: Host, target: Host) -> None:
    return_code, round_trip_seconds = builder.rng.choice((4, 5)), builder.sample_round_trip_time(target)
    for time in generate_paced_times(builder, 0.4, 200, 400):
        connection = TcpConnection(builder, time, attacker, target, 1883, round_trip_seconds).perform_handshake()
        client_id, keep_alive = builder.sample_word(0, 23), builder.rng.choice((10, 30, 60))
        connect = messages.build_mqtt_connect(client_id, keep_alive, builder.sample_word(0, 16))
        connection.exchange_messages(connect, messages.build_mqtt_connack(return_code)).close()


def add_http_guessing(builder: TrafficBuilder, attacker: Host, target: Host) -> None:
    is_persistent = builder.sample_bernoulli(0.4)
    uses_post = builder.sample_bernoulli(0.5)
    round_trip_seconds = builder.sample_log_uniform(0.0002, 0.02)
    connection = TcpConnection(builder, 0, attacker, target, 80, round_trip_seconds).perform_handshake()
    for time in generate_paced_times(builder, 0.5, 200, 400):
        connection.time = max(connection.time, time)
        method, path = "POST" if uses_post else "GET", "/" + builder.sample_word(1, 200)
        request = messages.build_http_request(method, path, uses_post * builder.sample_count(20, 90))
        connection.exchange_messages(request, messages.build_http_response(401, 30))
        if not is_persistent:
            connection.close()
            connection = TcpConnection(builder, connection.time, attacker, target, 80, round_trip_seconds)
            connection.perform_handshake()


def add_login_guessing(builder: TrafficBuilder, attacker: Host, target: Host) -> None:
    """Guess passwords over SSH, Telnet and similar protocols, in which the sensor cannot see a failed login."""
    port, round_trip_seconds = builder.rng.choice((21, 22, 23, 2323, 3389)), builder.sample_round_trip_time(target)
    for time in generate_paced_times(builder, 0.7, 50, 300):
        connection = TcpConnection(builder, time, attacker, target, port, round_trip_seconds).perform_handshake()
        connection.exchange_messages(bytes(builder.sample_count(8, 900)), bytes(builder.sample_count(8, 900)))
        connection.time += builder.sample_log_uniform(0.01, 3)
        connection.close()


def _generate_guesses(builder: TrafficBuilder) -> Iterator[tuple[float, logins.Credentials]]:
    """Yield the time and credentials of each guess. 30% of the runs take minutes."""
    period_seconds = builder.sample_log_uniform(*((3, 15) if builder.sample_bernoulli(0.3) else (0.02, 3)))
    users = builder.rng.sample(_USERS, builder.sample_count(1, len(_USERS)))
    for time in builder.generate_times(period_seconds, builder.sample_count(30, 160), 0):
        yield time, (builder.rng.choice(users), builder.sample_word(3, 12))


def add_guessing(
    builder: TrafficBuilder, attacker: Host, target: Host, services: Sequence[tuple[logins.LoginDialogue, int, int]]
) -> None:
    """Guess against one of `services`: a dialogue, its standard port, and its maximum attempts per connection."""
    rng = builder.rng
    add_login, standard_port, max_attempt_count = rng.choice(services)
    port = builder.choose_variant((standard_port, standard_port, rng.randint(1024, 30000)), _HELD_OUT_PORTS)
    round_trip_seconds, task_count = builder.sample_round_trip_time(target), rng.choice((1, 1, 4, 16))
    batches = list(batched(_generate_guesses(builder), rng.randint(1, max_attempt_count), strict=False))
    for index, guesses in enumerate(batches):
        # Parallel tasks open their connections together.
        time = batches[index - index % task_count][0][0] + index % task_count * 0.001
        connection = builder.open_connection(time, attacker, target, port, round_trip_seconds)
        add_login(connection, [credentials for _, credentials in guesses], False)
        connection.close()


def add_http_basic_guessing(builder: TrafficBuilder, attacker: Host, target: Host) -> None:
    client, path = http.HttpClient(builder, attacker, target), builder.rng.choice(("/", http.sample_path(builder)))
    method = builder.rng.choice(("GET", "GET", "HEAD"))
    for time, credentials in _generate_guesses(builder):
        fields = {"Authorization": "Basic " + base64.b64encode(":".join(credentials).encode()).decode()}
        client.send_request(time, path, 401, method=method, headers=fields, response_bytes=380)


def add_http_form_guessing(builder: TrafficBuilder, attacker: Host, target: Host) -> None:
    """Submit a login form repeatedly. Many applications reject a login with status 200 or a redirect."""
    rng, client = builder.rng, http.HttpClient(builder, attacker, target)
    path = rng.choice(("/login", "/login.php", "/wp-login.php", "/api/auth", http.sample_path(builder)))
    user_key, password_key = rng.choice(
        (("username", "password"), ("log", "pwd"), ("user", "pass"), ("email", "passwd"))
    )
    status_code, response_bytes = rng.choice((200, 200, 302, 401, 403)), builder.sample_count(40, 2500)
    location = rng.choice(("form", "form", "form", "json", "query"))
    for time, (user, password) in _generate_guesses(builder):
        form = f"{user_key}={user}&{password_key}={password}&Login=Login"
        body, content_type = form, http.FORM_TYPE
        if location == "json":
            body, content_type = f'{{"{user_key}":"{user}","{password_key}":"{password}"}}', http.JSON_TYPE
        request_target, body = (f"{path}?{form}", "") if location == "query" else (path, body)
        client.send_request(
            time,
            request_target,
            status_code,
            body=body.encode(),
            content_type=content_type,
            response_bytes=response_bytes,
        )
