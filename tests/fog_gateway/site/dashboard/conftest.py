"""The dashboard's tests share one Chromium and one HTTP server. Each test has its own site behind that server."""

from types import SimpleNamespace

import pytest
from playwright.sync_api import sync_playwright

from fog_gateway.settings import SiteHttpSettings
from fog_gateway.site.http.server import serve_in_background
from tests.support.dashboard_site import DashboardSite
from tests.support.dashboard_user import CHROMIUM_FLAGS, DESKTOP_OPTIONS, PHONE_OPTIONS, DashboardUser
from tests.support.environment import require_program
from tests.support.site_api import create_api_client
from tools.embedded.ports import LOOPBACK_HOST, reserve_port


@pytest.fixture(scope="package")
def server():
    async def forward_request(scope, receive, send):
        await server.site.get_app()(scope, receive, send)

    with (
        reserve_port() as port,
        serve_in_background(forward_request, SiteHttpSettings(listen=f"{LOOPBACK_HOST}:{port}")),
    ):
        server = SimpleNamespace(site=None, listen=f"{LOOPBACK_HOST}:{port}", url=f"http://{LOOPBACK_HOST}:{port}/")
        yield server


@pytest.fixture(scope="package")
def tabs(server):
    """A desktop's tab and a phone's, with their script errors, CSP violations and requests to other origins."""
    errors = []
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=require_program("chromium"), args=CHROMIUM_FLAGS)
        desktop, phone = (browser.new_page(**options) for options in (DESKTOP_OPTIONS, PHONE_OPTIONS))
        for page in (desktop, phone):
            page.on("pageerror", errors.append)
            page.on("console", lambda message: "Content Security" in message.text and errors.append(message.text))
            page.on("request", lambda request: server.url in request.url or errors.append(request.url))
        yield SimpleNamespace(desktop=desktop, phone=phone, errors=errors)
        browser.close()


@pytest.fixture
def site(server, tmp_path):
    with DashboardSite(tmp_path) as server.site:
        yield server.site


@pytest.fixture
def api(server, site):
    with create_api_client(server.listen) as client:
        yield client


@pytest.fixture(params=["desktop", "phone", "keyboard"])
def device(request):
    return request.param


@pytest.fixture
def user(server, tabs, site, device):
    page = tabs.phone if device == "phone" else tabs.desktop
    tabs.errors.clear()
    yield DashboardUser(page, server.url, device)
    page.unroute_all(behavior="ignoreErrors")
    page.emulate_media(color_scheme="light")
    page.mouse.move(0, 0)
    page.goto(f"{server.url}healthz")  # It has the dashboard's origin, and no script that polls.
    page.evaluate("sessionStorage.clear()")
    assert not tabs.errors
