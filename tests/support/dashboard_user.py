"""Operates the dashboard in Chromium with a mouse, by touch on a phone, or with only a keyboard."""

from playwright.sync_api import expect

from tests.support.site_api import API_TOKEN

CHROMIUM_FLAGS = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-gpu",
    "--disable-sync",
    "--no-first-run",
]
DESKTOP_OPTIONS = {"viewport": {"width": 1280, "height": 800}}
PHONE_OPTIONS = {"viewport": {"width": 360, "height": 740}, "is_mobile": True, "has_touch": True}
MAX_TAB_PRESSES = 100

expect.set_options(timeout=30_000)


class DashboardUser:
    def __init__(self, page, url, device):
        self.page, self.url, self.device = page, url, device
        self.rows = page.locator("tbody tr")
        self.banner, self.notices = page.locator("#health"), page.locator("#notices")
        self.drawer, self.form = page.locator("dialog.drawer"), page.locator("dialog.form-dialog")

    def sign_in(self, fragment=None, token=API_TOKEN):
        self.page.goto(f"{self.url}#token={token}")
        expect(self.page.locator("#site")).to_have_text("site-1")
        if fragment:
            self.open_link(fragment)

    def open_link(self, fragment):
        self.page.goto(f"{self.url}#{fragment}")

    def get_fragment(self):
        return self.page.evaluate("location.hash.slice(1)")

    def get_button(self, name, scope=None):
        return (scope or self.page).get_by_role("button", name=name, exact=True)

    def get_row_link(self, key):
        return self.page.locator(f'tr[data-key="{key}"] a')

    def expect_rows(self, *keys):
        expect(self.rows).to_have_count(len(keys))
        for index, key in enumerate(keys):
            expect(self.rows.nth(index)).to_have_attribute("data-key", key)

    def activate(self, control):
        if self.device == "keyboard":
            self._reach_by_keyboard(control)
            self.page.keyboard.press("Space" if control.get_attribute("type") == "checkbox" else "Enter")
        elif self.device == "phone":
            control.tap()
        else:
            control.click()

    def press_button(self, name, scope=None):
        self.activate(self.get_button(name, scope))

    def open_page(self, name):
        self.activate(self.page.get_by_role("navigation").get_by_role("link", name=name))

    def close_drawer(self):
        if self.device == "keyboard":
            self.page.keyboard.press("Escape")
        else:
            self.press_button("Close")
        expect(self.drawer).to_be_hidden()

    def fill_field(self, label, text, scope=None):
        field = (scope or self.page).get_by_label(label, exact=True)
        self._reach_by_keyboard(field)
        field.fill(text)

    def select_option(self, name, text, scope=None):
        select = (scope or self.page).get_by_role("combobox", name=name, exact=True)
        self._reach_by_keyboard(select)
        select.select_option(label=text)

    def set_filter(self, name, text):
        toggle = self.page.locator(".filters .toggle")
        if self.device == "phone" and toggle.get_attribute("aria-expanded") == "false":
            toggle.tap()
        self.select_option(name, text)

    def _reach_by_keyboard(self, control):
        if self.device != "keyboard":
            return
        expect(control).to_be_visible()
        element = control.element_handle()
        for _ in range(MAX_TAB_PRESSES):
            key = element.evaluate(
                """element => element === document.activeElement ? null
                : element.compareDocumentPosition(document.activeElement) === Node.DOCUMENT_POSITION_FOLLOWING
                ? "Shift+Tab" : "Tab" """
            )
            if key is None:
                return
            self.page.keyboard.press(key)
        raise AssertionError(f"{control} is not reached in {MAX_TAB_PRESSES} presses of Tab")
