"""How a site fetches plans, from a stand-in for the lead's server on loopback."""

import hashlib
import shlex
import ssl
import threading
import time
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

pytest.importorskip("nvflare")

from feddose.consortium.flare import courier, route
from feddose.consortium.rehearsal import LOOPBACK, enrol

PLAN = b"The bytes of a plan."


@pytest.fixture
def folders(tmp_path, synthetic_study):
    hub, sites = enrol(tmp_path / "with a space", synthetic_study, ["site01", "site02"])
    return hub, sites["site01"], sites["site02"]


@contextmanager
def serving(hub, certificate, pause=0.0):
    """It sends one plan, a byte at a time, and yields the list of the reports that it is sent."""
    heard = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            heard.append(self.rfile.read(int(self.headers["Content-Length"])))
            body = PLAN * (len(heard) == 1)
            self.send_response(200 if body else 204)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            for byte in body:
                time.sleep(pause)
                self.wfile.write(bytes([byte]))

    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(certificate, certificate.with_suffix(".key"))
    with HTTPServer((LOOPBACK, hub.consortium().port), Handler) as server:
        server.socket = context.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield heard
        finally:
            server.shutdown()


def test_a_slow_plan_arrives_and_its_command_can_be_pasted(folders, monkeypatch, capsys):
    hub, site, _ = folders
    monkeypatch.setattr(route, "_SECONDS", 2.0)
    with serving(hub, hub.certificates[0], pause=0.15):
        assert courier.fetch_plans(site) == ""
    command = shlex.split(capsys.readouterr().out.partition("A plan waits: ")[2])
    assert command[3:] == [str(site.root), hashlib.sha256(PLAN).hexdigest()[:16]]


def test_another_member_cannot_pass_for_the_server(folders):
    hub, site, other = folders
    with serving(hub, other.certificate) as heard:
        assert f"is not {LOOPBACK}" in courier.fetch_plans(site)
    assert not heard and not site.inbox.exists()


def test_a_failure_is_told_once(folders, monkeypatch, capsys):
    tries = iter(range(3))
    monkeypatch.setattr(courier, "time", type("Clock", (), {"sleep": lambda _: next(tries)}))
    with pytest.raises(StopIteration):
        courier.keep_fetching(folders[1])
    assert capsys.readouterr().out.count("the connection is refused") == 1
