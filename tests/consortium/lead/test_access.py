"""Keys and certificates, made by FLARE's commands, without a running server."""

import base64
import os
import shutil
import socket
import threading
from datetime import timedelta

import pytest

pytest.importorskip("nvflare")

from feddose.consortium import lead, member, service
from feddose.consortium.flare import certificates, route
from feddose.consortium.flare.processes import running
from feddose.consortium.lead.access import sealing_keys
from feddose.consortium.shared.folders import LeadFolder, SiteFolder
from feddose.consortium.shared.membership import Admission, MembershipRequest
from feddose.consortium.site import checkup
from feddose.core.errors import InputError


def unused_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


@pytest.fixture(scope="module")
def founded(tmp_path_factory, synthetic_study):
    """Its host is reserved never to exist, and no test dials it."""
    root = tmp_path_factory.mktemp("founded")
    made = lead.create(root / "hub", host="hub.invalid", port=443, listen_port=unused_port())
    member.request(root / "site", synthetic_study, site="site01")
    lead.admit(root / "hub", root / "site" / "request.json", root / "first.json")
    member.join(root / "site", root / "first.json", fingerprint=made.fingerprint)
    return root


@pytest.fixture
def pair(founded, tmp_path, monkeypatch):
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    root = shutil.copytree(founded, tmp_path / "copy")
    return LeadFolder(root / "hub"), SiteFolder(root / "site")


def shorten(hub, path, days):
    path.write_bytes(certificates.renewed(hub, certificates.read(path), timedelta(days=days)))


def renewal(hub, site, out):
    member.renew(site.root)
    lead.admit(hub.root, site.root / "request.json", out)
    return out


def test_certificates_warn_then_refuse_and_are_renewed_with_the_same_keys(pair, tmp_path):
    hub, site = pair
    before, sealing = hub.consortium().credentials["site01"], sealing_keys(hub)
    assert certificates.expiry_warnings(site) == certificates.expiry_warnings(hub) == []
    for folder, path in ((site, site.certificate), (hub, hub.certificates[0])):
        shorten(hub, path, 80)
        assert "feddose consortium renew" in certificates.expiry_warnings(folder)[0]
        shorten(hub, path, -0.5)
        with pytest.raises(InputError, match="certificate expired on"):
            service.start(folder.root)
    member.join(site.root, renewal(hub, site, tmp_path / "renewed.json"))
    lead.renew(hub.root)
    for folder in pair:
        certificates.require_valid(folder)
        assert certificates.expiry_warnings(folder) == []
    after = hub.consortium().credentials["site01"]
    assert (after.identity, after.key, sealing_keys(hub)) == (before.identity, before.key, sealing)


def test_a_renewal_is_only_of_a_members_own_present_key(pair, tmp_path):
    hub, site = pair
    leads = base64.b64encode(hub.certificates[1].read_bytes())
    MembershipRequest(site="site01", request=leads, renewal=True).write(tmp_path / "r.json")
    with pytest.raises(InputError, match="not the site"):
        lead.admit(hub.root, tmp_path / "r.json", tmp_path / "a.json", replace=True)
    Admission(site="site01", admission=leads, renewal=True).write(tmp_path / "a.json")
    with pytest.raises(InputError, match="does not renew this site's"):
        member.join(site.root, tmp_path / "a.json")
    lead.revoke(hub.root, "site01")
    with pytest.raises(InputError, match="was revoked on"):
        renewal(hub, site, tmp_path / "never.json")
    assert (hub.consortium().sites, sealing_keys(hub)) == ((), {})
    with pytest.raises(InputError, match="not a member"):
        lead.revoke(hub.root, "site01")


def test_a_second_key_is_taken_only_as_a_replacement_with_a_new_sealing_key(pair, tmp_path):
    hub, site = pair
    old, sealing, out = hub.consortium().identities(), sealing_keys(hub), tmp_path / "a.json"
    asked = member.renew(site.root, new_keys=True)
    asked.model_copy(update={"sealing_key": sealing["site01"]}).write(tmp_path / "half.json")
    with pytest.raises(InputError, match="needs new keys"):
        lead.admit(hub.root, tmp_path / "half.json", out, replace=True)
    with pytest.raises(InputError, match=f"--replace.*{asked.code}"):
        lead.admit(hub.root, site.root / "request.json", out)
    assert (hub.consortium().identities(), sealing_keys(hub), out.exists()) == (old, sealing, False)


def test_a_request_without_a_sealing_key_is_refused(pair, tmp_path):
    hub, site = pair
    asked = member.renew(site.root, new_keys=True)
    asked.model_copy(update={"sealing_key": None}).write(site.request)
    with pytest.raises(InputError, match=r"no sealing key.*--new-keys"):
        lead.admit(hub.root, site.request, tmp_path / "a.json", replace=True)


def test_a_damaged_key_or_certificate_is_named_before_flare_would_retry_for_ever(pair, damages):
    hub, site = pair
    kits = [(site, site.root_certificate), (site, site.certificate)]
    kits += [(hub, path) for path in hub.certificates]
    for folder, path in kits + [(folder, path.with_suffix(".key")) for folder, path in kits[1:]]:
        for _ in damages(path, flips=3):
            with pytest.raises(InputError, match=f"{path.name}.* is damaged"):
                certificates.require_valid(folder)
    for _ in damages(hub.authority / "rootCA.key", flips=3):
        with pytest.raises(InputError, match=r"rootCA\.key is damaged"):
            lead.renew(hub.root)


def test_a_port_that_is_busy_on_one_address_is_refused(pair):
    hub, _ = pair
    with (
        socket.create_server(("127.0.0.2", hub.consortium().listen_port)),
        pytest.raises(InputError, match="cannot listen on port"),
        running(hub),
    ):
        pass


@pytest.mark.parametrize(
    ("status", "advice"), [(403, "allow CONNECT to hub.invalid:443"), (407, "wants a login")]
)
def test_check_says_what_to_ask_when_the_proxy_refuses(pair, monkeypatch, status, advice):
    def refuse():
        with proxy.accept()[0] as connection:
            asked.append(connection.recv(4096))
            connection.sendall(b"HTTP/1.1 %d No\r\nContent-Length: 0\r\n\r\n" % status)

    with socket.create_server(("127.0.0.1", 0)) as proxy:
        asked, port = [], proxy.getsockname()[1]
        threading.Thread(target=refuse, daemon=True).start()
        monkeypatch.setenv("https_proxy", f"http://user:secret@127.0.0.1:{port}")
        lines = {each.subject: each for each in member.check(pair[1].root)}
    assert asked[0].startswith(b"CONNECT hub.invalid:443 ")
    assert advice in lines["Route"].detail
    assert "secret" not in lines["Route"].detail
    assert [each.state for each in lines.values()] == ["ok", "failed", "not tried", "ok", "ok"]


def test_a_proxy_of_another_kind_is_refused_at_once_and_no_proxy_is_obeyed(pair, monkeypatch):
    monkeypatch.setenv("https_proxy", "socks5://127.0.0.1:1080")
    with pytest.raises(InputError, match="http://HOST:PORT"):
        service.start(pair[1].root)
    monkeypatch.setenv("no_proxy", "hub.invalid")
    assert route.route_of(pair[1]).proxy is None


def test_check_names_a_clock_that_is_off(pair, monkeypatch):
    monkeypatch.setattr(checkup, "knock", lambda folder: -900.0)
    clock = member.check(pair[1].root)[2]
    assert (clock.state, "900 s behind" in clock.detail) == ("failed", True)
