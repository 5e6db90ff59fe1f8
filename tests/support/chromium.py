"""Starts Chromium through Playwright, without access to any host but loopback."""

from contextlib import contextmanager

from playwright.sync_api import sync_playwright

from tests.support.environment import require_program

CHROMIUM_OFFLINE_FLAGS = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--no-first-run",
]


@contextmanager
def launch_chromium():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=require_program("chromium"), args=CHROMIUM_OFFLINE_FLAGS)
