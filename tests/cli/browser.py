"""Just enough of Chromium's DevTools protocol, over a pipe, to point at a page and read it."""

import base64
import json
import os
import select
import shutil
import signal
import subprocess

_NAMES = ("chromium", "chromium-browser", "google-chrome")
PROGRAM = next(filter(None, map(shutil.which, _NAMES)), None)
_FLAGS = ["--headless", "--no-sandbox", "--disable-gpu", "--remote-debugging-pipe", "--disable-dev-shm-usage"]
_FLAGS.append("--disable-features=BackForwardCache")  # So that going back loads the page again, as for a file.
_OFFLINE = ["--disable-background-networking", "--disable-component-update", "--host-resolver-rules=MAP * ~NOTFOUND"]


class Browser:
    """``events`` has what it has said unasked, such as a script's exceptions and its requests."""

    def __init__(self, profile):
        command = ["sh", "-c", 'exec "$@" 3<&0 4>&1 </dev/null >/dev/null 2>&1', "sh", PROGRAM, *_FLAGS, *_OFFLINE]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
        self._process = subprocess.Popen([*command, f"--user-data-dir={profile}"], **pipes, start_new_session=True)
        self._unread, self._calls, self._session, self.events = b"", 0, {}, []
        target = self.call("Target.createTarget", url="about:blank")
        self._session = self.call("Target.attachToTarget", **target, flatten=True)
        for domain in ("Page", "Runtime", "Network", "Log"):
            self.call(f"{domain}.enable")

    def close(self):
        with self._process:
            os.killpg(self._process.pid, signal.SIGKILL)

    def call(self, method, **params):
        self._calls += 1
        request = {"id": self._calls, "method": method, "params": params, **self._session}
        self._process.stdin.write(json.dumps(request).encode() + b"\0")
        while (message := self._read()).get("id") != self._calls:
            pass
        assert "error" not in message, message
        return message["result"]

    def open(self, path, width=1100, height=900, script=True):
        self.call("Emulation.setDeviceMetricsOverride", width=width, height=height, deviceScaleFactor=1, mobile=False)
        self.call("Emulation.setScriptExecutionDisabled", value=not script)
        self.call("Emulation.setEmulatedMedia", media="screen")
        self._load("Page.navigate", url=path.as_uri())

    def leave_and_go_back(self):
        self._load("Page.navigate", url="about:blank")
        history = self.call("Page.getNavigationHistory")
        previous = history["entries"][history["currentIndex"] - 1]
        self._load("Page.navigateToHistoryEntry", entryId=previous["id"])
        self.value("new Promise((done) => requestAnimationFrame(() => setTimeout(done)))")

    def said(self, method):
        return [event["params"] for event in self.events if event.get("method") == method]

    def value(self, expression):
        answer = self.call("Runtime.evaluate", expression=expression, returnByValue=True, awaitPromise=True)
        assert "exceptionDetails" not in answer, answer
        return answer["result"].get("value")

    def each(self, selector, expression="one.textContent"):
        return self.value(f"[...document.querySelectorAll({json.dumps(selector)})].map((one) => {expression})")

    def point(self, selector, click=False):
        """Move the mouse to the middle of the first such element, or to the end of a curve."""
        x, y = self.bring_into_view(selector)
        self.call("Input.dispatchMouseEvent", type="mouseMoved", x=x, y=y)
        if click:
            for kind in ("mousePressed", "mouseReleased"):
                self.call("Input.dispatchMouseEvent", type=kind, x=x, y=y, button="left", clickCount=1)

    def tap(self, selector):
        x, y = self.bring_into_view(selector)
        self.call("Input.dispatchTouchEvent", type="touchStart", touchPoints=[{"x": x, "y": y}])
        self.call("Input.dispatchTouchEvent", type="touchEnd", touchPoints=[])

    def swipe_down(self, selector):
        """Drag a finger down from an element, which scrolls the page up."""
        x, y = self.bring_into_view(selector)
        self.call("Input.dispatchTouchEvent", type="touchStart", touchPoints=[{"x": x, "y": y}])
        for distance in (30, 100, 200):
            self.call("Input.dispatchTouchEvent", type="touchMove", touchPoints=[{"x": x, "y": y + distance}])
        self.call("Input.dispatchTouchEvent", type="touchEnd", touchPoints=[])

    def press(self, key):
        code = {"Tab": 9, "Escape": 27}[key]
        for kind in ("rawKeyDown", "keyUp"):
            self.call("Input.dispatchKeyEvent", type=kind, key=key, windowsVirtualKeyCode=code)

    def fill(self, selector, text):
        """Type over what a box holds."""
        self.value(f"{{ const box = document.querySelector({json.dumps(selector)}); box.focus(); box.select(); }}")
        self.call("Input.insertText", text=text)

    def picture(self):
        return base64.b64decode(self.call("Page.captureScreenshot")["data"])

    def _load(self, method, **params):
        self.events.clear()
        self.call(method, **params)
        while not self.said("Page.loadEventFired"):
            self._read()

    def bring_into_view(self, selector):
        """Scroll to the first such element. Return where its middle is, or the end of a curve."""
        return self.value(f"""{{
            const one = document.querySelector({json.dumps(selector)});
            one.scrollIntoView({{block: "center"}});
            const box = one.getBoundingClientRect();
            const at = one.getPointAtLength?.(1e9).matrixTransform(one.getScreenCTM());
            at ? [at.x - 1, at.y] : [box.x + box.width / 2, box.y + box.height / 2];
        }}""")

    def _read(self):
        while b"\0" not in self._unread:
            assert select.select([self._process.stdout], [], [], 120)[0], "Chromium does not answer"
            chunk = self._process.stdout.read(2**16)
            assert chunk, "Chromium has ended"
            self._unread += chunk
        message, _, self._unread = self._unread.partition(b"\0")
        self.events.append(json.loads(message))
        return self.events[-1]
