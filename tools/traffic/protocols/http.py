"""HTTP messages, and a client that sends them."""

import json
import random
from collections.abc import Mapping, Sequence
from http import HTTPStatus

from tools.traffic.builder import TcpConnection, TrafficBuilder
from tools.traffic.headers import Host

FORM_TYPE, JSON_TYPE = "application/x-www-form-urlencoded", "application/json"
_BOUNDARY = "----FormBoundary7MA4YWxkTrZu0gW"
MULTIPART_TYPE = f"multipart/form-data; boundary={_BOUNDARY}"
PORTS = (80, 80, 80, 80, 81, 3000, 5000, 8000, 8080, 8080, 8081, 8888, 49152)
HELD_OUT_PORTS = (7547, 9090, 18080)
PARAMETER_NAMES = ("id", "q", "name", "page", "file", "user", "search", "cat", "ip", "lang", "item", "comment")
# Attacks and benign clients draw from one list, since attack tools often imitate a browser.
_USER_AGENTS = (
    "Mozilla/5.0 (X11; Linux x86_64; rv:128.0) Gecko/20100101 Firefox/128.0",
    "Mozilla/5.0 (Windows NT 10.0; Win64; x64) AppleWebKit/537.36 (KHTML, like Gecko) Chrome/126.0 Safari/537.36",
    "Mozilla/4.0 (compatible; MSIE 8.0; Windows NT 6.1; Trident/4.0; .NET CLR 2.0.50727)",
    "Dalvik/2.1.0 (Linux; U; Android 13; Build/TQ3A)",
    "Linux/4.9 UPnP/1.0 Portable SDK for UPnP devices/1.6",
    "curl/8.5.0",
    "python-requests/2.32.3",
)


def sample_path(builder: TrafficBuilder) -> str:
    directory = builder.rng.choice(("", "", "/api/v1", "/cgi-bin", "/app", "/" + builder.sample_word(2, 12)))
    return f"{directory}/{builder.sample_word(3, 12)}{builder.rng.choice(('', '', '.php', '.php', '.cgi', '.aspx'))}"


def build_multipart_body(name: str, content: bytes, filename: str = "", content_type: str = "image/jpeg") -> bytes:
    file_headers = f'; filename="{filename}"\r\nContent-Type: {content_type}' if filename else ""
    head = f'--{_BOUNDARY}\r\nContent-Disposition: form-data; name="{name}"{file_headers}\r\n\r\n'
    return head.encode() + content + f"\r\n--{_BOUNDARY}--\r\n".encode()


class HttpClient:
    """A client of one server, with seeded headers, connection reuse and segmentation."""

    def __init__(self, builder: TrafficBuilder, client: Host, server: Host, port: int | None = None) -> None:
        self._builder, self._hosts = builder, (client, server)
        self._port = port or builder.choose_variant(PORTS, HELD_OUT_PORTS)
        self._is_persistent, self._splits_requests = builder.sample_bernoulli(0.5), builder.sample_bernoulli(0.25)
        self._round_trip_seconds = builder.sample_round_trip_time(server)
        self._connection: TcpConnection | None = None
        self._headers = {"Host": f"{builder.sample_word(3, 14)}.example"}
        optional_headers = {
            "User-Agent": builder.rng.choice(_USER_AGENTS),
            "Accept": builder.rng.choice(("*/*", "text/html,application/xhtml+xml,application/xml;q=0.9,*/*;q=0.8")),
            "Accept-Language": "en-US,en;q=0.5",
            "Accept-Encoding": "gzip, deflate",
            "Cookie": f"session={builder.rng.randbytes(builder.sample_count(8, 200)).hex()}; lang=en",
        }
        self._headers |= {name: value for name, value in optional_headers.items() if builder.sample_bernoulli(0.75)}

    def sample_tool_agent(self, tool_agents: Sequence[str]) -> None:
        """Set User-Agent to one of `tool_agents` for 30% of clients, as a tool does with its default settings."""
        profile = random.Random(self._builder.profile_seed)
        if tool_agents and profile.random() < 0.3:
            self._headers["User-Agent"] = profile.choice(tool_agents)

    def send_request(
        self,
        time: float,
        target: str,
        status_code: int = 200,
        *,
        method: str = "",
        body: bytes = b"",
        content_type: str = FORM_TYPE,
        headers: Mapping[str, str] = {},
        response_bytes: int = 0,
    ) -> None:
        """Add a request and its response. `method` defaults to POST if there is a `body`, and otherwise to GET."""
        builder, method = self._builder, method or ("POST" if body else "GET")
        fields = {**self._headers, **headers}
        if body:
            fields |= {"Content-Type": content_type, "Content-Length": str(len(body))}
        lines = [f"{method} {target} HTTP/1.1", *(f"{name}: {value}" for name, value in fields.items()), "", ""]
        request = "\r\n".join(lines).encode() + body
        connection = self._connection or builder.open_connection(
            time, *self._hosts, self._port, self._round_trip_seconds
        )
        connection.time = max(connection.time, time)
        if self._splits_requests:
            offset = len(request) - len(body) if body else builder.rng.randrange(16, len(request))
            connection.send_payload(0, request[:offset])
            request = request[offset:]
        body_bytes = 0 if method == "HEAD" or status_code == 304 else response_bytes or builder.sample_count(20, 2500)
        connection.exchange_messages(request, _build_response(status_code, body_bytes))
        self._connection = connection if self._is_persistent else None
        if not self._is_persistent:
            connection.close()

    def send_parameter(
        self, time: float, path: str, location: str, name: str, value: str, encoded_value: str, status_code: int = 200
    ) -> None:
        """Send a parameter in `location`: query, path, form, json, multipart, or the name of a header."""
        match location:
            case "query":
                self.send_request(time, f"{path}?{name}={encoded_value}", status_code)
            case "path":
                self.send_request(time, f"{path}/{encoded_value}", status_code)
            case "form":
                self.send_request(time, path, status_code, body=f"{name}={encoded_value}&submit=Submit".encode())
            case "json":
                body = json.dumps({name: value, "limit": 20}).encode()
                self.send_request(time, path, status_code, body=body, content_type=JSON_TYPE)
            case "multipart":
                body = build_multipart_body(name, value.encode())
                self.send_request(time, path, status_code, body=body, content_type=MULTIPART_TYPE)
            case "Cookie":
                self.send_request(time, path, status_code, headers={location: f"{name}={encoded_value}"})
            case "Referer":
                self.send_request(time, path, status_code, headers={location: f"http://a.example/?q={encoded_value}"})
            case _:
                self.send_request(time, path, status_code, headers={location: value.replace("\n", " ")})


def _build_response(status_code: int, body_bytes: int) -> bytes:
    extra_header = {401: 'WWW-Authenticate: Basic realm="device"\r\n', 302: "Location: /index\r\n"}.get(status_code, "")
    head = f"HTTP/1.1 {status_code} {HTTPStatus(status_code).phrase}\r\nServer: httpd\r\n{extra_header}"
    body = (b"<p>Status of the device, line 10.</p>\n" * (body_bytes // 38 + 1))[:body_bytes]
    return f"{head}Content-Type: text/html\r\nContent-Length: {body_bytes}\r\n\r\n".encode() + body
