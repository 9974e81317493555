"""The process of a server or a site: FLARE's own main module, confined, in the current folder."""

import os
import runpy
import sys
import threading
from pathlib import Path

from feddose.consortium.flare.admission import guard_server
from feddose.consortium.flare.confinement import confine_site, keep_address_private
from feddose.consortium.flare.courier import keep_fetching
from feddose.consortium.flare.processes import kill_descendants
from feddose.consortium.flare.route import use_proxy
from feddose.consortium.shared.folders import LeadFolder, SiteFolder


def _end_with_parent() -> None:
    """The parent holds our standard input open, however it ends."""
    os.read(sys.stdin.fileno(), 1)
    kill_descendants(os.getpid())
    os._exit(1)


def main(role: str, *settings: str) -> None:
    """Run FLARE as ``role``, which is "server" or "client", with its ``KEY=VALUE`` settings."""
    threading.Thread(target=_end_with_parent, daemon=True).start()
    keep_address_private()
    if role == "client":
        confine_site(site := SiteFolder(Path.cwd().parent))
        use_proxy(site)
        threading.Thread(target=keep_fetching, args=[site], daemon=True).start()
    else:
        guard_server(LeadFolder(Path.cwd().parent))
    # FLARE splits its jobs' command lines at spaces, which a relative workspace cannot hold.
    options = ["secure_train=true", "org=feddose", "config_folder=config", *settings]
    sys.argv[1:] = ["-m", ".", "-s", f"fed_{role}.json", "--set", *options]
    runpy.run_module(f"nvflare.private.fed.app.{role}.{role}_train", run_name="__main__")


if __name__ == "__main__":
    main(*sys.argv[1:])
