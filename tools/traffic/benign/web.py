"""Benign HTTP that resembles injection, scanning or guessing."""

import base64
import json
from urllib.parse import quote_plus

from tools.traffic.builder import TrafficBuilder
from tools.traffic.protocols import http

_SEARCH_PHRASES = (
    "select a plan from the list",
    "european union members",
    "credit union near me",
    "how to drop a table leg",
    "O'Brien's pub",
    "rock 'n' roll",
    "tom & jerry",
    'order by friday "free delivery"',
    "update firmware and reboot",
    "insert coin or card",
    "where is my order",
    "sleep (8 hours) tips",
    "cat food | dog food",
    "1+1=2",
    "price < 100 and size > 5",
    "java script tutorial",
    "men's shoes -- sale",
    "wait... what?",
    "C# or C++",
    "alert: door open; check id",
    "50% off (today)",
    "delete from favourites",
    '27" monitor',
    "it's 5 o'clock",
    "select all",
    "trade union selection",
    "ping pong; echo park",
)
_PARAMETER_VALUES = (
    "/var/log/app/current.log",
    "C:\\Users\\Public\\report.pdf",
    "../images/logo.png",
    "https://shop.example/a?b=1&c=2",
    "name,id,created",
    "id|name|type",
    "1920x1080;24;en-US",
    "status eq 'open' and id gt 5",
    "<b>Hello</b><br/>",
    "$(price)",
    '{"select":["id","name"],"from":"sensors","where":{"id":5}}',
    "created desc",
    "user@mail.example",
    "温度 センサー",
    "a[0]=1",
)
_SOAP_ARGUMENTS = (
    "<InstanceID>0</InstanceID><Channel>Master</Channel>",
    '<SearchCriteria>upnp:class derivedfrom "object.item" and dc:title contains "it\'s"</SearchCriteria>',
    "<MetaData>&lt;DIDL-Lite&gt;&lt;item id=&quot;1&quot;&gt;Select&lt;/item&gt;&lt;/DIDL-Lite&gt;</MetaData>",
    "<NewExternalPort>5000</NewExternalPort><NewPortMappingDescription>update</NewPortMappingDescription>",
    "<!-- settings --><Path>/etc/config/network</Path><Script><![CDATA[scene 1]]></Script>",
)


def add_search_queries(builder: TrafficBuilder) -> None:
    """Add parameters that hold SQL words, quotes, markup and paths, in every location that attacks use."""
    rng, client, path = builder.rng, http.HttpClient(builder, *builder.sample_host_pair(0.5)), http.sample_path(builder)
    for time in builder.generate_times(builder.sample_log_uniform(0.05, 15), builder.sample_count(3, 80)):
        value = rng.choice(rng.choice((_SEARCH_PHRASES, _SEARCH_PHRASES, _PARAMETER_VALUES)))
        if builder.sample_bernoulli(0.15):
            value = base64.b64encode(rng.randbytes(builder.sample_count(12, 600))).decode()
        location = rng.choice(("query", "query", "query", "form", "json", "json", "multipart", "Cookie", "Referer"))
        encoded_value = quote_plus(quote_plus(value) if builder.sample_bernoulli(0.1) else value)
        status_code = rng.choice((*[200] * 12, 302, 400, 404, 500))
        client.send_parameter(time, path, location, rng.choice(http.PARAMETER_NAMES), value, encoded_value, status_code)


def add_soap_requests(builder: TrafficBuilder) -> None:
    rng = builder.rng
    client = http.HttpClient(builder, *builder.sample_host_pair(0.1), rng.choice((80, 1400, 5000, 7547, 49152, 49153)))
    for time in builder.generate_times(builder.sample_log_uniform(0.1, 15), builder.sample_count(5, 120)):
        action = rng.choice(("GetVolume", "Search", "SelectPreset", "UpdateObject", "DeletePortMapping"))
        body = (
            '<?xml version="1.0"?><s:Envelope xmlns:s="http://schemas.xmlsoap.org/soap/envelope/"><s:Body>'
            f'<u:{action} xmlns:u="urn:device:1">{rng.choice(_SOAP_ARGUMENTS)}</u:{action}></s:Body></s:Envelope>'
        )
        client.send_request(
            time,
            "/upnp/control/service1",
            rng.choice((200, 200, 200, 500)),
            body=body.encode(),
            content_type='text/xml; charset="utf-8"',
            headers={"SOAPAction": f'"urn:device:1#{action}"'},
        )
        if builder.sample_bernoulli(0.2):
            fields = {"CALLBACK": "<http://192.0.2.1:3400/notify>", "NT": "upnp:event"}
            client.send_request(
                time, "/upnp/event/service1", rng.choice((200, 412)), method="SUBSCRIBE", headers=fields
            )


def add_file_uploads(builder: TrafficBuilder) -> None:
    """Add uploads of firmware, images and logs."""
    rng, client, path = builder.rng, http.HttpClient(builder, *builder.sample_host_pair(0.4)), http.sample_path(builder)
    filename, content_type, magic = rng.choice(
        (
            ("firmware.bin", "application/octet-stream", b"\x27\x05\x19\x56"),
            ("snapshot.jpg", "image/jpeg", b"\xff\xd8\xff\xe0"),
            ("plan.webp", "image/webp", b"RIFF"),
            ("system.log", "text/plain", b""),
        )
    )
    for time in builder.generate_times(builder.sample_log_uniform(1, 30), builder.sample_count(1, 12)):
        content = magic + rng.randbytes(builder.sample_count(200, 40000))
        if not magic:
            content = "\n".join(rng.choices(_SEARCH_PHRASES, k=builder.sample_count(1, 60))).encode()
        if builder.sample_bernoulli(0.3):
            client.send_request(time, f"/files/{filename}", 201, method="PUT", body=content)
        else:
            body = http.build_multipart_body("file", content, filename, content_type)
            client.send_request(time, path, body=body, content_type=http.MULTIPART_TYPE)


def add_web_crawling(builder: TrafficBuilder) -> None:
    """Add a crawler or a page with many assets, some missing, and a poller of one missing path."""
    rng, client = builder.rng, http.HttpClient(builder, *builder.sample_host_pair(0.5))
    missing_fraction, repeated_path = rng.uniform(0, 0.25), http.sample_path(builder) * builder.sample_bernoulli(0.25)
    for time in builder.generate_times(builder.sample_log_uniform(0.005, 3), builder.sample_count(10, 200)):
        path = f"/{builder.sample_word(2, 8)}/{builder.sample_word(3, 20)}"
        path += rng.choice(("", ".html", ".js", ".css", ".png"))
        is_missing = repeated_path or builder.sample_bernoulli(missing_fraction)
        client.send_request(time, repeated_path or path, 404 if is_missing else rng.choice((200, 200, 200, 301, 304)))


def add_authenticated_polling(builder: TrafficBuilder) -> None:
    """Add a client that logs in and then posts readings. Some servers challenge each request first."""
    rng, client, path = builder.rng, http.HttpClient(builder, *builder.sample_host_pair(0.4)), http.sample_path(builder)
    fields = {"Authorization": "Basic " + base64.b64encode(f"device:{builder.sample_word(6, 12)}".encode()).decode()}
    is_challenged, is_json, response_bytes = (
        builder.sample_bernoulli(0.3),
        builder.sample_bernoulli(0.5),
        builder.sample_count(2, 900),
    )
    for index in range(rng.randint(1, 3)):
        client.send_request(
            index * 4, "/login", 302, body=f"username=admin&password={builder.sample_word(6, 12)}".encode()
        )
    for time in builder.generate_times(builder.sample_log_uniform(0.2, 20), 150):
        value = rng.randint(0, 999)
        body = json.dumps({"sensor": "t1", "value": value}) if is_json else f"sensor=t1&value={value}"
        if is_challenged:
            client.send_request(time, path, 401)
        client.send_request(
            time,
            path,
            body=body.encode(),
            content_type=http.JSON_TYPE if is_json else http.FORM_TYPE,
            headers=fields,
            response_bytes=response_bytes,
        )
