"""What a job may say of who reaches it: its interface and its secret."""

from __future__ import annotations

import contextlib
import fcntl
import ipaddress
import os
import secrets
import socket
import stat
import struct
import tempfile
from pathlib import Path

from hyper_parallel.errors import UsageError, listed

INTERFACE, SECRET, SECRET_FILE = "HYPER_PARALLEL_INTERFACE", "HYPER_PARALLEL_SECRET", "HYPER_PARALLEL_SECRET_FILE"
HOME_SECRET = "~/.config/hyper-parallel/secret"
_SHORTEST, _LONGEST = 16, 4096  # a short one could be guessed from a proof that was overheard
_GET_ADDRESS = 0x8915  # SIOCGIFADDR


def named_secret() -> bytes | None:
    text, path = os.environ.get(SECRET), os.environ.get(SECRET_FILE)
    if text and path:
        raise UsageError(f"Both {SECRET} and {SECRET_FILE} are set. Unset one.")
    if not (text or path):
        return None
    try:
        with contextlib.ExitStack() as stack:
            secret = stack.enter_context(open(path, "rb")).read(_LONGEST) if path else os.fsencode(text or "")
    except OSError as error:
        raise UsageError(f"{SECRET_FILE}: cannot read {path}: {error.strerror}.") from None
    if len(secret := secret.strip()) < _SHORTEST:
        raise UsageError(
            f"{SECRET_FILE if path else SECRET}: a secret needs {_SHORTEST} characters or more. Make one with "
            "`openssl rand -hex 32`."
        )
    return secret


def home_secret(*, create: bool) -> bytes | None:
    """None where there is no home that can keep one private."""
    path = Path(os.path.expanduser(HOME_SECRET))
    if create and path.is_absolute() and not os.path.lexists(path):
        with contextlib.suppress(OSError):
            path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            with tempfile.NamedTemporaryFile(dir=path.parent) as draft:
                write_secret(draft.fileno())
                os.link(draft.name, path)  # whole or not at all, and never over that of a job starting beside us
    return read_private(path)


def write_secret(file: int) -> None:
    os.write(file, secrets.token_hex(32).encode() + b"\n")
    os.fsync(file)


def read_private(path: Path) -> bytes | None:
    """The secret in a file, if only this user can read or have written it."""
    with contextlib.suppress(OSError), open(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb") as file:
        info = os.fstat(file.fileno())
        if stat.S_ISREG(info.st_mode) and info.st_uid == os.geteuid() and not info.st_mode & 0o077:
            return secret if len(secret := file.read(_LONGEST).strip()) >= _SHORTEST else None
    return None


def named_interface() -> tuple[str, str] | None:
    """The name and the address of the interface that the job names, by its name or by a network such as 10.1.0.0/16."""
    if not (wanted := os.environ.get(INTERFACE)):
        return None
    interfaces = _interfaces()
    if wanted in interfaces:
        return wanted, interfaces[wanted]
    with contextlib.suppress(ValueError):
        network = ipaddress.ip_network(wanted, strict=False)
        for name, address in interfaces.items():
            if ipaddress.ip_address(address) in network:
                return name, address
    known = listed([f"{name} ({address})" for name, address in interfaces.items()])
    raise UsageError(f"{INTERFACE} is {wanted!r}, but the IPv4 interfaces of {socket.gethostname()} are {known}.")


def _interfaces() -> dict[str, str]:
    found = {}
    with socket.socket(type=socket.SOCK_DGRAM) as probe:
        for _, name in socket.if_nameindex():
            with contextlib.suppress(OSError):
                found[name] = socket.inet_ntoa(
                    fcntl.ioctl(probe, _GET_ADDRESS, struct.pack("40s", os.fsencode(name)))[20:24]
                )
    return found


def is_loopback(host: str) -> bool:
    """By its spelling alone."""
    with contextlib.suppress(ValueError):
        address = ipaddress.ip_address(host.strip("[]"))
        return address.is_loopback or address.is_unspecified
    return host.lower().split(".")[0] in ("localhost", "localhost4", "localhost6", "ip6-localhost")


def is_this_host(host: str) -> bool:
    if is_loopback(host):
        return True
    with contextlib.suppress(OSError, UnicodeError), socket.socket(type=socket.SOCK_DGRAM) as probe:
        probe.connect((host, 9))  # this only looks up the route
        return bool(is_loopback(address := probe.getpeername()[0]) or address == probe.getsockname()[0])
    return False
