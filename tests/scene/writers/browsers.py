"""One interface to a tab of Chromium, through Playwright, and of Firefox, through WebDriver BiDi.

Playwright cannot drive a distribution's Firefox. Input is sent as native events, and DNS is disabled.
"""

import contextlib
import itertools
import json
import shutil
import subprocess
import time

import pytest

TIMEOUT_SECONDS = 120
_FIREFOX_PREFERENCES = {
    "network.dns.disabled": True,
    "network.captive-portal-service.enabled": False,
    "network.connectivity-service.enabled": False,
    "services.settings.server": "data:,#remote-settings-dummy/v1",
    "browser.download.folderList": 2,
    "browser.download.alwaysOpenPanel": False,
    "dom.w3c_touch_events.enabled": 1,
}
_WEBDRIVER_KEYS = {"ArrowDown": "\ue015", "Enter": "\ue006", "Escape": "\ue00c", "End": "\ue010"}


def wait_until(get_value):
    """Return the first true result of `get_value`."""
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while not (value := get_value()):
        assert time.monotonic() < deadline, f"timeout after {TIMEOUT_SECONDS} s"
        time.sleep(0.02)
    return value


class Tab:
    """A browser tab. `errors` collects script errors, dialogs and, in Chromium, subresource requests."""

    def query(self, selector, expression="element"):
        """Return the JavaScript `expression` for each `element` that matches `selector`."""
        return self.evaluate(f"[...document.querySelectorAll({selector!r})].map((element) => {expression})")

    def get_texts(self, selector):
        return self.query(selector, "element.textContent")

    def get_text(self, selector):
        return self.get_texts(selector)[0]

    def wait_for_frame(self):
        self.evaluate("new Promise((resolve) => requestAnimationFrame(() => setTimeout(resolve, 0, 0)))")

    def scroll_to(self, selector):
        """Scroll an element into view, and return its bounding box."""
        expression = "(element.scrollIntoView({block: 'nearest'}), element.getBoundingClientRect().toJSON())"
        return self.query(selector, expression)[0]

    def click(self, selector, count=1):
        box = self.scroll_to(selector)
        self.click_at(box["x"] + box["width"] / 2, box["y"] + box["height"] / 2, count)

    def press(self, *keys):
        for key in keys:
            self.hold_key(key, 1)

    def set_value(self, selector, value):
        """Focus a control and set its value. The popup of a menu is out of reach of headless input."""
        self.query(
            selector,
            f"(element.focus(), element.value = {value!r}, "
            "['input', 'change'].map((type) => element.dispatchEvent(new Event(type, {bubbles: true}))))",
        )


class ChromiumTab(Tab):
    def __init__(self, browser):
        self._page, self.errors = browser.new_page(), []
        for event in ("pageerror", "dialog"):
            self._page.on(event, lambda payload: self.errors.append(payload))
        self._page.on("console", lambda message: message.type == "error" and self.errors.append(message.text))
        self._page.on("request", self._record_request)

    def _record_request(self, request):
        if not (request.url.startswith(("data:", "blob:")) or request.is_navigation_request()):
            self.errors.append(request.url)

    def open(self, path):
        self._page.goto(path.as_uri(), timeout=1000 * TIMEOUT_SECONDS)

    def reload(self):
        self._page.reload()

    def evaluate(self, expression):
        return self._page.evaluate(expression)

    def resize(self, width, height):
        self._page.set_viewport_size({"width": width, "height": height})

    def click_at(self, x, y, count=1):
        self._page.mouse.click(x, y, click_count=count)

    def scroll_at(self, x, y, delta):
        self._page.mouse.move(x, y)
        self._page.mouse.wheel(0, delta)

    def hold_key(self, key, count):
        for _ in range(count):
            self._page.keyboard.down(key)
        self._page.keyboard.up(key)

    def touch(self, frames):
        """Move fingers through `frames`, each of which has one (x, y) for each finger."""
        session = self._page.context.new_cdp_session(self._page)
        types = ["touchStart", *["touchMove"] * (len(frames) - 1), "touchEnd"]
        for event_type, frame in zip(types, [*frames, []], strict=True):
            points = [{"id": index, "x": x, "y": y} for index, (x, y) in enumerate(frame)]
            session.send("Input.dispatchTouchEvent", {"type": event_type, "touchPoints": points})

    def upload(self, selector, path):
        self._page.set_input_files(selector, path)

    def download(self, selector, path):
        with self._page.expect_download() as download:
            self.click(selector)
        download.value.save_as(path)
        return path


class FirefoxTab(Tab):
    def __init__(self, session):
        self._session, self.errors = session, session.errors
        self._context = session.send("browsingContext.create", type="tab")["context"]

    def _send(self, method, **parameters):
        return self._session.send(method, context=self._context, **parameters)

    def _perform(self, source_type, actions):
        self._send(
            "input.performActions", actions=[{"type": source_type, "id": source_type, "actions": actions}]
        )

    def open(self, path):
        self._send("browsingContext.navigate", url=path.as_uri(), wait="complete")

    def reload(self):
        self._send("browsingContext.reload", wait="complete")

    def evaluate(self, expression):
        reply = self._session.send(
            "script.evaluate",
            expression=f"Promise.resolve({expression}).then((value) => JSON.stringify(value ?? null))",
            target={"context": self._context},
            awaitPromise=True,
        )
        assert reply["type"] == "success", reply["exceptionDetails"]["text"]
        return json.loads(reply["result"]["value"])

    def resize(self, width, height):
        self._send("browsingContext.setViewport", viewport={"width": width, "height": height})

    def click_at(self, x, y, count=1):
        click = [{"type": "pointerDown", "button": 0}, {"type": "pointerUp", "button": 0}]
        self._perform("pointer", [{"type": "pointerMove", "x": round(x), "y": round(y)}, *click * count])
        self._send("input.releaseActions")

    def scroll_at(self, x, y, delta):
        self._perform(
            "wheel", [{"type": "scroll", "x": round(x), "y": round(y), "deltaX": 0, "deltaY": delta}]
        )

    def hold_key(self, key, count):
        value = _WEBDRIVER_KEYS.get(key, key)
        self._perform("key", [{"type": event, "value": value} for event in [*["keyDown"] * count, "keyUp"]])

    def touch(self, frames):
        sources = []
        for index, positions in enumerate(zip(*frames, strict=True)):
            first, *moves = ({"type": "pointerMove", "x": round(x), "y": round(y)} for x, y in positions)
            actions = [
                first,
                {"type": "pointerDown", "button": 0},
                *moves,
                {"type": "pointerUp", "button": 0},
            ]
            parameters = {"pointerType": "touch"}
            sources.append(
                {"type": "pointer", "id": f"touch{index}", "parameters": parameters, "actions": actions}
            )
        self._send("input.performActions", actions=sources)

    def upload(self, selector, path):
        (node,) = self._send("browsingContext.locateNodes", locator={"type": "css", "value": selector})[
            "nodes"
        ]
        self._send("input.setFiles", element={"sharedId": node["sharedId"]}, files=[str(path)])

    def download(self, selector, path):
        self.click(selector)
        while not self._session.downloads:
            self._session.receive()
        shutil.move(self._session.downloads.pop(), path)
        return path


class _BidiSession:
    def __init__(self, connection):
        self._connection, self._command_ids = connection, itertools.count()
        self.errors, self.downloads = [], []
        self.send("session.new", capabilities={})
        events = ["log.entryAdded", "browsingContext.userPromptOpened", "browsingContext.downloadEnd"]
        self.send("session.subscribe", events=events)

    def receive(self):
        message = json.loads(self._connection.recv(TIMEOUT_SECONDS))
        method, event = message.get("method"), message.get("params", {})
        if method == "browsingContext.downloadEnd":
            self.downloads.append(event["filepath"])
        elif method and event.get("level", "error") == "error":
            self.errors.append(event)
        return message

    def send(self, method, **parameters):
        command_id = next(self._command_ids)
        self._connection.send(json.dumps({"id": command_id, "method": method, "params": parameters}))
        while (message := self.receive()).get("id") != command_id:
            pass
        assert message["type"] == "success", f"{method}: {message['message']}"
        return message["result"]


def _find_executable(*names):
    return next(filter(None, map(shutil.which, names)), None) or pytest.skip(f"needs {names[0]} on the PATH")


@contextlib.contextmanager
def launch_chromium(directory):
    """Yield a tab."""
    executable = _find_executable("chromium", "chromium-browser")
    arguments = ["--disable-gpu", "--disable-background-networking", "--host-resolver-rules=MAP * ~NOTFOUND"]
    with pytest.importorskip("playwright.sync_api").sync_playwright() as driver:
        browser = driver.chromium.launch(executable_path=executable, args=arguments, downloads_path=directory)
        yield ChromiumTab(browser)
        browser.close()


@contextlib.contextmanager
def launch_firefox(directory):
    """Yield a tab. `directory` receives the profile and the downloads."""
    executable = _find_executable("firefox", "firefox-esr")
    client = pytest.importorskip("websockets.sync.client")
    preferences = _FIREFOX_PREFERENCES | {"browser.download.dir": str(directory)}
    lines = (f"user_pref({json.dumps(name)}, {json.dumps(value)});\n" for name, value in preferences.items())
    (directory / "user.js").write_text("".join(lines))
    command = [executable, "--headless", "--no-remote", "--profile", directory, "--remote-debugging-port=0"]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        try:
            address_path = directory / "WebDriverBiDiServer.json"
            wait_until(
                lambda: process.poll() is not None or (address_path.exists() and address_path.read_text())
            )
            assert process.poll() is None, f"{executable} exited with status {process.returncode}"
            url = "ws://{ws_host}:{ws_port}/session".format_map(json.loads(address_path.read_text()))
            with client.connect(url, proxy=None, max_size=None, ping_interval=None) as connection:
                session = _BidiSession(connection)
                yield FirefoxTab(session)
        finally:
            process.terminate()
