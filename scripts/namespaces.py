"""Follow both consortium guides across six network namespaces, on a synthetic study.

    sudo .venv/bin/python scripts/namespaces.py [--keep FOLDER]

    lead --- router --- site01
    :8002    :443  +--- site02
                   +--- proxy --- site03

The lead has a private address, and cannot reach or resolve its own public name. The third site
has no route but an HTTP proxy that wants a login. It exits 0 if all went as the guides say, 77 if
the machine does not allow namespaces, and 1 otherwise.
"""

import argparse
import re
import shutil
import signal
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

from machines import Machine, NotAllowedError, stop

HOST = "hub.example.org"
#: From the range that RFC 2544 keeps for tests.
PUBLIC = "198.18.0.1"
LOGIN = "site:secret"
RELAYS = str(Path(__file__).with_name("relays.py").absolute())
SITES = ("site01", "site02", "site03")
PATIENCE = 180
QUICK = "[training]\nrounds = 2\nhead_rounds = 3\n"
STUDY = f"""name = "Across namespaces"
purpose = "To try the guides on synthetic scans."
responsible = "The study office, office@example.org"
ends = 2999-12-31
regions = "study/regions.tsv"
[privacy]
exact = true
[tasks.train]
[tasks.evaluate]
folds = 2
{QUICK}"""


def build(stack, root):
    named = f"{PUBLIC} {HOST}"
    lead, router, inside = (Machine(stack, root, name) for name in ("lead", "router", SITES[2]))
    proxy, *direct = (Machine(stack, root, name, named) for name in ("proxy", *SITES[:2]))
    router.ip(f"address add {PUBLIC}/32 dev lo")
    router.link(lead, "10.0.0")
    for number, machine in enumerate([*direct, proxy], 1):
        router.link(machine, f"198.18.{number}")
        machine.ip(f"route add default via 198.18.{number}.1")
    proxy.link(inside, "10.0.1")
    router.background(RELAYS, "forward", f"{PUBLIC}:443", "10.0.0.2:8002")
    proxy.background(RELAYS, "proxy", "10.0.1.1:3128", f"{HOST}:443", LOGIN)
    return lead, router, [*direct, inside]


def deal_data(lead, sites):
    """Each site gets its own rows and scans. The lead's whole copy is only to compare with."""
    from feddose import simulate

    whole = simulate(lead.folder / "study", sites=3, people_per_site=24, regions=12, volumes=80)
    whole.write_text(whole.read_text() + QUICK)
    (lead.folder / "lead.toml").write_text(STUDY)
    header, *rows = whole.with_name("participants.tsv").read_text().splitlines(keepends=True)
    for site in sites:
        others = shutil.ignore_patterns(*(f"*{name}*" for name in SITES if name != site.name))
        shutil.copytree(whole.parent, site.folder, ignore=others, dirs_exist_ok=True)
        site_rows = [row for row in rows if f"\t{site.name}\t" in row]
        (site.folder / "participants.tsv").write_text("".join([header, *site_rows]))


def at_once(sites, commands, **expected):
    """Run a command at each site, without one waiting for another."""
    with ThreadPoolExecutor() as pool:
        commands = [commands] * len(sites) if isinstance(commands, str) else commands
        return list(pool.map(lambda site, line: site.run(line, **expected), sites, commands))


def after(label, output):
    return re.search(rf"{label} (\S+)", output)[1]


def require(holds, what):
    if not holds:
        raise SystemExit(f"FAILED: {what}")
    print(f"  ok: {what}", flush=True)


def await_status(lead, **states):
    deadline = time.monotonic() + PATIENCE
    while True:
        shown = lead.run("consortium status hub")
        is_shown = all(re.search(rf"{site} +{state}\b", shown) for site, state in states.items())
        if is_shown or time.monotonic() > deadline:
            return require(is_shown, f"status shows {states}")
        time.sleep(3)


def admit(lead, site, asked, options=""):
    site.send("site/request.json", lead)
    command = f"consortium admit hub request.json --out admission.json {options}"
    lead.run(command, says=after("Code:", asked))
    lead.send("admission.json", site)
    (lead.folder / "admission.json").unlink()


def agree(lead, sites, plan):
    lead.run(f"consortium propose hub lead.toml --out {plan}")
    for site in sites:
        lead.send(plan, site)
    previews = at_once(sites, f"consortium preview site {plan}")
    neighbours = [after("with the code", each) for each in previews[1:] + previews[:1]]
    approve = f"consortium approve site {plan} --exact --by 'The data officer' --code"
    at_once(sites, [f"{approve} {code}" for code in neighbours])


def enrol(lead, sites):
    made = lead.run(f"consortium create hub --host {HOST} --port 443 --listen-port 8002")
    lead.start("hub")
    for site, asked in zip(
        sites, at_once(sites, "consortium request site study.toml"), strict=True
    ):
        admit(lead, site, asked)
    at_once(
        sites, f"consortium join site admission.json --fingerprint {after('Fingerprint:', made)}"
    )
    inside = sites[2]
    inside.run("consortium check site", status=1, says="Ask IT")
    inside.env["https_proxy"] = f"http://{LOGIN}@10.0.1.1:3128"
    at_once(sites, "consortium check site", says="takes this site's key")
    for site in sites:
        site.start("site")
    await_status(lead, **dict.fromkeys(SITES, "yes"))


def require_simulated_bits(lead, model):
    ours, theirs = (lead.folder / each / "weights.safetensors" for each in (model, "simulated"))
    require(ours.read_bytes() == theirs.read_bytes(), f"{model} has the bits of feddose train")


def study(lead, sites):
    agree(lead, sites, "plan.json")
    lead.run("consortium run hub plan.json evaluate --out results", says="was sealed")
    lead.run("consortium run hub plan.json train --out model --results results/results.json")
    lead.run("train study/study.toml --exact --out simulated")
    require_simulated_bits(lead, "model")
    card = (lead.folder / "model" / "MODEL_CARD.md").read_text()
    copies = [next(site.folder.glob("site/results/*/model/*.md")).read_text() for site in sites]
    require("| AUC |" in card and copies == [card] * 3, "each site has the card, with figures")


def cut_cable(lead, router):
    router.ip("link set site01 down")
    await_status(lead, site01="no", site02="yes", site03="yes")
    router.ip("link set site01 up")
    await_status(lead, site01="yes")


def rejoin(site):
    stop(site.service)
    site.run("consortium join site admission.json")
    site.start("site")


def replace_keys(lead, site):
    lead.run(f"consortium revoke hub {site.name}")
    site.run("consortium check site", status=1, says="revoked or replaced")
    await_status(lead, **{site.name: "revoked"})
    admit(lead, site, site.run("consortium renew site --new-keys"), "--replace")
    rejoin(site)


def renew(lead, site):
    admit(lead, site, site.run("consortium renew site"))
    rejoin(site)
    lead.run("consortium renew hub")
    stop(lead.service)
    lead.start("hub")


def mend_log(lead, sites):
    agree(lead, sites, "second.json")
    log = sites[0].folder / "site" / "audit.jsonl"
    log.write_text(log.read_text().replace("The data officer", "Somebody else", 1))
    sites[0].run("consortium verify-log site", status=2, says="fails verification")
    lead.run("consortium run hub second.json train --out second", status=1, says="audit log")
    sites[0].run("consortium new-log site --by 'The data officer'")
    lead.run("consortium resume hub", says="was sealed")
    require_simulated_bits(lead, "second")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--keep", type=Path, help="a new folder, which keeps every machine's files")
    keep, started = parser.parse_args().keep, time.monotonic()
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))
    with ExitStack() as stack:
        if keep:
            keep.mkdir()
        root = (keep or Path(stack.enter_context(tempfile.TemporaryDirectory()))).absolute()
        try:
            lead, router, sites = build(stack, root)
        except NotAllowedError as error:
            print(f"Nothing was tried: this machine does not allow network namespaces: {error}.")
            print("Run it as root, on Linux with iproute2, outside any unprivileged container.")
            return 77
        deal_data(lead, sites)
        enrol(lead, sites)
        study(lead, sites)
        cut_cable(lead, router)
        replace_keys(lead, sites[2])
        renew(lead, sites[1])
        mend_log(lead, sites)
        sites[2].run("consortium withdraw site", says="Withdrawn")
        sites[2].run("consortium verify-log site", says="is whole")
    print(f"All went as the guides say, in {time.monotonic() - started:.0f} s.")
    return 0


if __name__ == "__main__":
    sys.exit(main())
