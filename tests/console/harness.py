"""The real app on a TLS port of loopback, and what a person does to a page."""

import socket
import threading
from contextlib import contextmanager

import uvicorn
from fastapi.testclient import TestClient

from tests.server.harness import bearer, wait_for, write_picture
from wardround_server.api.cookies import CONSOLE_HEADER
from wardround_server.tls.certificates import ensure_certificate

MARKUP = '<img src=x onerror="alert(1)"> & <b>blue</b>'
LABELS = {"red": "red", "green": "green", "blue": MARKUP}
OWN_PAGE = {CONSOLE_HEADER: "1"}
PAGES = "/console/studies/colours"
_WAY_TO = """target => {
    if (!target.isConnected) return "redrawn";
    if (target === document.activeElement) return "here";
    const isBefore = document.activeElement.compareDocumentPosition(target) & Node.DOCUMENT_POSITION_PRECEDING;
    return isBefore ? "Shift+Tab" : "Tab";
}"""


def write_site(folder, colours, seed):
    """Of each colour, 6 patients for testing, 12 for training and 6 held out."""
    folder.mkdir(parents=True)
    rows = ["path,label,patient,split"]
    for colour in colours:
        for split in ["test"] * 6 + ["train"] * 12 + ["val"] * 6:
            write_picture(folder / f"{len(rows)}.png", colour, (seed, len(rows)))
            label = LABELS[colour].replace('"', '""')
            rows.append(f'{len(rows)}.png,"{label}",p{len(rows)},{split}')
    (folder / "labels.csv").write_text("\n".join(rows))
    return folder


@contextmanager
def listening(app, state):
    certificate = ensure_certificate(state, [])
    options = {"lifespan": "off", "ws": "none", "log_config": None, "timeout_graceful_shutdown": 1}
    server = uvicorn.Server(uvicorn.Config(app, ssl_certfile=certificate, **options))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        (thread := threading.Thread(target=server.run, args=([listener],))).start()
        try:
            wait_for(lambda: server.started, "the server")
            yield f"https://127.0.0.1:{listener.getsockname()[1]}"
        finally:
            server.should_exit = server.force_exit = True
            thread.join()


def with_cookie(app, token):
    """A client that has signed in, and holds nothing but its cookie."""
    client = TestClient(app, base_url="https://testserver")
    assert client.post("/console/sign-in", headers=bearer(token)).status_code == 204
    return client


def press(page, target, key="Enter"):
    """Reaches `target` with the Tab key alone."""
    element = target.element_handle()
    for _ in range(60):
        way = element.evaluate(_WAY_TO)
        if way == "here":
            return page.keyboard.press(key)
        if way == "redrawn":
            element = target.element_handle()
        else:
            page.keyboard.press(way)
    raise AssertionError(f"the keyboard does not reach {target}")


def type_in(page, label, text):
    press(page, page.get_by_label(label, exact=True), "Control+a")
    page.keyboard.insert_text(text)


def button(page, name):
    return page.get_by_role("button", name=name, exact=True)


def link(page, name):
    return page.get_by_role("link", name=name, exact=True)


def follow(page, target):
    with page.expect_navigation():
        press(page, target)


def check_page(page):
    """It fits a phone, every control and picture has a name, and no label has become markup."""
    wide = page.viewport_size
    page.set_viewport_size({"width": 360, "height": 740})
    assert page.evaluate("document.documentElement.scrollWidth") <= 360, page.url
    page.set_viewport_size(wide)
    nameless = "all => all.filter(each => !each.labels.length && !each.ariaLabel).map(each => each.outerHTML)"
    assert page.locator("input, select, textarea").evaluate_all(nameless) == []
    assert page.locator("img:not([alt]), svg:not([aria-hidden], [aria-label]), img[src=x], b").count() == 0
    assert page.locator("h1").count() == 1
