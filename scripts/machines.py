"""Machines for namespaces.py: each a network namespace, a folder, a cache and a hosts file.

No link leads to the real machine's network, so nothing in them can reach it.
"""

import os
import shlex
import shutil
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

#: ``ip netns exec`` gives each command mounts of its own, so the real file stays as it is.
WITH_HOSTS = 'mount --bind hosts /etc/hosts && exec "$@"'


class NotAllowedError(Exception):
    pass


def ip(*words):
    if sys.platform != "linux" or not shutil.which("ip"):
        raise NotAllowedError("it needs Linux, and the ip command of iproute2")
    done = subprocess.run(["ip", *map(str, words)], capture_output=True, text=True, check=False)
    if done.returncode:
        raise NotAllowedError(f"ip {words[0]} {words[1]} says: {done.stderr.strip()}")


def stop(process):
    process.terminate()
    process.wait()


class Machine:
    def __init__(self, stack: ExitStack, root: Path, name: str, hosts: str = ""):
        self.name, self.folder, self.stack = name, root / name, stack
        self.space = f"feddose-{os.getpid()}-{name}"
        self.folder.mkdir()
        (self.folder / "hosts").write_text(f"127.0.0.1 localhost {os.uname().nodename}\n{hosts}\n")
        self.env = {k: v for k, v in os.environ.items() if not k.lower().endswith("_proxy")}
        self.env["FEDDOSE_CACHE"] = str(self.folder / "cache")
        ip("netns", "add", self.space)
        stack.callback(ip, "netns", "delete", self.space)
        self.ip("link set lo up")
        ip("netns", "exec", self.space, "mount", "--bind", self.folder / "hosts", "/etc/hosts")

    def ip(self, words):
        ip("-n", self.space, *words.split())

    def link(self, other, network):
        """Lay a cable, on which this machine is ``network``.1 and the other ``network``.2."""
        self.ip(f"link add {other.name} type veth peer name {self.name} netns {other.space}")
        for near, far, number in ((self, other, 1), (other, self, 2)):
            near.ip(f"address add {network}.{number}/24 dev {far.name}")
            near.ip(f"link set {far.name} up")

    def _popen(self, words, output):
        inside = ["ip", "netns", "exec", self.space, "sh", "-c", WITH_HOSTS, "-"]
        return subprocess.Popen(
            [*inside, sys.executable, *words],
            cwd=self.folder,
            env=self.env,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=subprocess.STDOUT,
            text=True,
        )

    def background(self, *words):
        with (self.folder / "output.log").open("a") as log:
            process = self._popen(words, log)
        self.stack.callback(stop, process)
        return process

    def start(self, folder):
        print(f"{self.name}$ feddose consortium start {folder} &", flush=True)
        self.service = self.background("-m", "feddose", "consortium", "start", folder)

    def run(self, command, *, status=0, says=""):
        """Run a ``feddose`` command as a guide prints it. Returns its output."""
        print(f"{self.name}$ feddose {command}\n", end="", flush=True)
        process = self._popen(["-m", "feddose", *shlex.split(command)], subprocess.PIPE)
        self.stack.callback(stop, process)
        output = process.communicate()[0]
        with (self.folder / "commands.log").open("a") as log:
            log.write(f"$ feddose {command}\n{output}\n")
        if process.returncode != status or says not in output:
            raise SystemExit(f"{output}\nFAILED: expected status {status} and {says!r}.")
        return output

    def send(self, path, other):
        shutil.copy(self.folder / path, other.folder)
