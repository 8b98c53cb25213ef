"""Two hosts on one machine: namespaces of their own, joined by one cable and by nothing else. It needs no root."""

import contextlib
import os
import shutil
import signal
import subprocess

import pytest

from tests.harness.pool import clean_environment

NAMES = ("node1", "node2")
ADDRESSES = ("192.0.2.1", "192.0.2.2")  # reserved for examples, and the hosts have no route to anywhere else
_PATH = f"{os.environ['PATH']}:/usr/sbin:/sbin"


class Hosts(contextlib.ExitStack):
    def __init__(self, folder):
        super().__init__()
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
            self._holders.append(self.enter_context(subprocess.Popen([*owner, *hold], stdin=-1, stdout=-1)))
            assert self._holders[-1].stdout.readline(), "the namespaces were not made"
        lines = ["127.0.0.1 localhost", *map(" ".join, zip(ADDRESSES, NAMES))]
        (self._folder / "hosts").write_text("\n".join(lines) + "\n")
        (self._folder / "nsswitch.conf").write_text("passwd: files\nhosts: files\n")
        self.run(0, "ip", "link", "add", "eth0", "type", "veth", "peer", "eth0", "netns", self._holders[1].pid)
        for host, (name, address) in enumerate(zip(NAMES, ADDRESSES)):
            self.run(host, "hostname", name)
            self.run(host, "ip", "address", "add", f"{address}/24", "dev", "eth0")
            for device in ("lo", "eth0"):
                self.run(host, "ip", "link", "set", device, "up")
            for file in filter(lambda file: os.path.exists(f"/etc/{file}"), ("hosts", "nsswitch.conf")):
                self.run(host, "mount", "--bind", self._folder / file, f"/etc/{file}")
            self.run(host, "mount", "-t", "tmpfs", "-o", "size=1m", "tmpfs", "/dev/shm")
        return self

    def run(self, host, *command):
        subprocess.run([*self._enter(host), *map(str, command)], env={"PATH": _PATH}, check=True)

    def start(self, host, *command, **environment):
        """A process whose output goes to `log(host)`."""
        environment = clean_environment(**environment)
        environment.pop("GLOO_SOCKET_IFNAME", None)
        with (self._folder / f"{host}.log").open("a") as log:
            words = [*self._enter(host), "env", "-C", self._folder, *command]
            process = subprocess.Popen([*map(str, words)], env=environment, stdout=log, stderr=log)
        self.callback(_stop, process)
        return process

    def log(self, host):
        return (self._folder / f"{host}.log").read_text()

    def cut_the_cable(self):
        self.run(1, "ip", "link", "set", "eth0", "down")

    def _enter(self, host):
        target = f"--target={self._holders[host].pid}"
        return ["nsenter", target, "--user", "--preserve-credentials", "--net", "--uts", "--mount"]


def _stop(process):
    process.send_signal(signal.SIGTERM)  # torchrun then ends its ranks
    with contextlib.suppress(subprocess.TimeoutExpired):
        process.wait(40)
    process.kill()
    process.wait()
