"""Two hosts on one machine: namespaces of their own, joined by one cable and by nothing else. It needs no root."""

import contextlib
import os
import shutil
import signal
import subprocess
from pathlib import Path

import pytest

from tests.harness.pool import clean_environment

NAMES = ("node1", "node2")
ADDRESSES = ("192.0.2.1", "192.0.2.2")  # reserved for examples, and the hosts have no route to anywhere else
_PATH = f"{os.environ['PATH']}:/usr/sbin:/sbin"


class Hosts(contextlib.ExitStack):
    def __init__(self, folder, *, as_root=False):
        """`as_root` keeps the real users, for daemons that change theirs."""
        super().__init__()
        self._user = [] if as_root else ["--user", "--preserve-credentials"]
        self._folder, self._holders = folder, []

    def build(self):
        if not all(shutil.which(tool, path=_PATH) for tool in ("ip", "unshare", "nsenter")):
            pytest.skip("making hosts needs iproute2 and util-linux")
        if subprocess.run(["unshare", "--map-root-user", "--net", "--mount", "true"], capture_output=True).returncode:
            pytest.skip("this system does not let users make namespaces")
        # A host lasts while its `cat` does, and that ends with this process at the latest.
        hold = ["unshare", "--net", "--uts", "--mount", "sh", "-c", "echo; exec cat"]
        for _ in NAMES:
            owner = self._enter(0)[:4] if self._holders else ["unshare", "--map-root-user"]
            self._holders.append(
                self.enter_context(subprocess.Popen([*(owner if self._user else []), *hold], stdin=-1, stdout=-1))
            )
            assert self._holders[-1].stdout.readline(), "the namespaces were not made"
        lines = ["127.0.0.1 localhost", *map(" ".join, zip(ADDRESSES, NAMES))]
        (self._folder / "hosts").write_text("\n".join(lines) + "\n")
        (self._folder / "nsswitch.conf").write_text("passwd: files\nhosts: files\n")
        self.add_cable("eth0", ADDRESSES)
        for host, name in enumerate(NAMES):
            self.run(host, "hostname", name)
            self.run(host, "ip", "link", "set", "lo", "up")
            for file in filter(lambda file: os.path.exists(f"/etc/{file}"), ("hosts", "nsswitch.conf")):
                self.run(host, "mount", "--bind", self._folder / file, f"/etc/{file}")
            self.run(host, "mount", "-t", "tmpfs", "-o", "size=1m", "tmpfs", "/dev/shm")
        return self

    def add_cable(self, name, addresses):
        self.run(0, "ip", "link", "add", name, "type", "veth", "peer", name, "netns", self._holders[1].pid)
        for host, address in enumerate(addresses):
            self.run(host, "ip", "address", "add", f"{address}/24", "dev", name)
            self.run(host, "ip", "link", "set", name, "up")

    def run(self, host, *command):
        subprocess.run([*self._enter(host), *map(str, command)], env={"PATH": _PATH}, check=True)

    def start(self, host, *command, **environment):
        """A process whose output goes to `log(host)`."""
        with (self._folder / f"{host}.log").open("a") as log:
            process = self._open(host, command, environment, stdout=log, stderr=log)
        self.callback(_stop, process)
        return process

    def ask(self, host, *command, **environment):
        """What a command prints."""
        return self._open(host, command, environment, stdout=subprocess.PIPE, text=True).communicate()[0].strip()

    def listening(self, host):
        return [line.split()[3] for line in self.ask(host, "ss", "-Hltn", PATH=_PATH).splitlines()]

    def kill_with_children(self, process):
        """As if its host had lost power, but for the connections being closed."""
        parents, pids = {}, [process.pid]
        for file in Path("/proc").glob("[0-9]*/stat"):
            with contextlib.suppress(OSError):
                parents[int(file.parent.name)] = int(file.read_text().rpartition(") ")[2].split()[1])
        for pid in pids:
            pids += [child for child, parent in parents.items() if parent == pid]
        for pid in pids:
            os.kill(pid, signal.SIGKILL)

    def log(self, host):
        return file.read_text() if (file := self._folder / f"{host}.log").exists() else ""

    def cut_the_cable(self):
        self.run(1, "ip", "link", "set", "eth0", "down")

    def _open(self, host, command, environment, **streams):
        environment = clean_environment(
            **{name: str(value) for name, value in {"HOME": self._folder, **environment}.items()}
        )
        environment.pop("GLOO_SOCKET_IFNAME", None)
        words = [*self._enter(host), "env", "-C", self._folder, *command]
        return subprocess.Popen([*map(str, words)], env=environment, stdin=subprocess.DEVNULL, **streams)

    def _enter(self, host):
        target = f"--target={self._holders[host].pid}"
        return ["nsenter", target, *self._user, "--net", "--uts", "--mount"]


def _stop(process):
    process.send_signal(signal.SIGTERM)  # torchrun then ends its ranks
    with contextlib.suppress(subprocess.TimeoutExpired):
        process.wait(40)
    process.kill()
    process.wait()
