"""Drives Chromium, for the tests of the pages."""

import shutil

import pytest
from selenium import webdriver

LOOKS = pytest.mark.parametrize(("scheme", "width"), [("light", 1200), ("dark", 360)])


def start_chromium():
    program, driver = shutil.which("chromium"), shutil.which("chromedriver")
    if not (program and driver):
        pytest.skip("no Chromium: run `make page-tools`")
    options = webdriver.ChromeOptions()
    options.binary_location = program
    # Chromium's sandbox cannot run as root, and the only pages are ours.
    for flag in ("headless", "no-sandbox", "disable-gpu", "disable-dev-shm-usage", "no-proxy-server"):
        options.add_argument(f"--{flag}")
    options.set_capability("goog:loggingPrefs", {"browser": "ALL"})
    return webdriver.Chrome(options, webdriver.ChromeService(driver))


class Page:
    def __init__(self, browser, url, scheme="light", width=1200):
        self.browser = browser
        features = [{"name": "prefers-color-scheme", "value": scheme}]
        browser.execute_cdp_cmd("Emulation.setEmulatedMedia", {"features": features})
        metrics = {"width": width, "height": 900, "deviceScaleFactor": 1, "mobile": False}
        browser.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", metrics)
        browser.get("about:blank")
        browser.get_log("browser")
        browser.get(url)

    def __call__(self, expression):
        return self.browser.execute_script(f"return {expression}")

    def count(self, selector):
        return len(self.browser.find_elements("css selector", selector))

    def find(self, selector):
        return self.browser.find_element("css selector", selector)

    def texts(self, selector):
        """The text of each match that is visible."""
        script = "return [...document.querySelectorAll(arguments[0])].filter((n) => n.checkVisibility())"
        return self.browser.execute_script(f"{script}.map((n) => n.innerText.trim())", selector)

    def text(self, name):
        return self(f"document.getElementById('{name}').textContent")

    def assert_sound(self, scheme, refusals=False):
        """With `refusals`, the console may tell of responses with an error's status."""
        log = self.browser.get_log("browser")
        assert [entry for entry in log if not (refusals and entry["source"] == "network")] == []
        assert self("document.documentElement.scrollWidth <= document.documentElement.clientWidth")
        assert self.count("img, main script") == 0
        assert not any(word in self("document.body.innerText") for word in ("NaN", "undefined", "Infinity"))
        assert not self("/NaN|undefined/.test(document.querySelector('main').innerHTML)")
        red = self("parseInt(getComputedStyle(document.body).backgroundColor.slice(4))")
        assert (red < 128) == (scheme == "dark")
