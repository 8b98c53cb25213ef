"""Who may join a job. A rank here is a thread, which reaches rank 0's network door over loopback."""

import contextlib
import os
import socket
import stat
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import hyper_parallel as hp
from hyper_parallel.cli._checkup import _settings
from hyper_parallel.errors import UsageError
from hyper_parallel.transport import access
from hyper_parallel.transport.door import Keys, knock
from hyper_parallel.transport.rendezvous import LOOPBACK, FileBoard, FixedBoard, Venue, meet
from hyper_parallel.transport.wire import line
from hyper_parallel.transport.world import World
from tests.runtime.test_rendezvous import free_port

SECRET = b"sixteen letters or more"


@pytest.fixture(autouse=True)
def own_folders(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.chdir(tmp_path)
    for name in (access.SECRET, access.SECRET_FILE, access.INTERFACE):
        monkeypatch.delenv(name, raising=False)


def join(rank, port, keys, timeout=20):
    venue = Venue(None if rank else FileBoard("job"), FixedBoard([LOOPBACK], port, keys, LOOPBACK))
    world = World(rank, 2, rank, meet(venue, rank, 2, timeout), None)
    world.monitor.barrier("meeting")
    world.close()


@contextlib.contextmanager
def rank_0(keys, timeout=20):
    """Gives its port once it listens, and waits for it to finish."""
    with ThreadPoolExecutor(1) as thread:
        first = thread.submit(join, 0, port := free_port(), keys, timeout)
        while not first.done():
            with contextlib.suppress(ConnectionRefusedError), socket.create_connection((LOOPBACK, port)):
                break
        yield port
        first.result()


def test_the_default_secret_is_made_once_and_is_private(tmp_path):
    for _ in range(2):
        with rank_0(Keys("job")) as port:
            join(1, port, Keys("job"))
        (file,) = (tmp_path / "home" / ".config" / "hyper-parallel").iterdir()
        assert stat.S_IMODE(file.stat().st_mode) == 0o600 and len(secret := access.home_secret(create=True)) == 64
        assert file.read_bytes().strip() == secret
    file.chmod(0o640)
    assert access.home_secret(create=True) is None


def test_neither_a_wrong_secret_nor_nonsense_joins_or_ends_the_job():
    nonsense = [b"\xff\n", b"7\n", b"[]\n", b"[" * 1500 + b"\n", b"x" * 5000, line("join", 1, 2, "host")]
    nonsense += [line("prove", "open", "a", ""), line("prove", [], 1, 2), line("prove", "secret", "\ud800", "é")]
    with rank_0(Keys("job", SECRET, b"open")) as port, socket.create_connection((LOOPBACK, port)):  # which stays idle
        for keys in Keys("job", SECRET + b"?"), Keys("job"), Keys("job", None, b"open"):
            with pytest.raises(hp.CommunicationError, match=r"refused .*HYPER_PARALLEL_SECRET"):
                join(1, port, keys)
        with pytest.raises(ConnectionRefusedError, match="another job"):
            knock(LOOPBACK, port, Keys("other", SECRET), 20)
        for data in nonsense:
            with socket.create_connection((LOOPBACK, port)) as stranger, contextlib.suppress(ConnectionError):
                stranger.sendall(data)
                stranger.shutdown(socket.SHUT_WR)
                assert b"welcome" not in stranger.makefile("rb").read()
        join(1, port, Keys("job", SECRET))


def test_rank_0_says_that_it_refused_one_when_a_rank_stays_away():
    with (
        pytest.raises(hp.RankTimeoutError, match=r"rank 1 did not join in 1 s\. A process on 127\.0\.0\.1 came with"),
        rank_0(Keys("job", SECRET), timeout=1) as port,
        pytest.raises(hp.CommunicationError, match="refused"),
    ):
        join(1, port, Keys("job", SECRET[::-1]))


@contextlib.contextmanager
def relay(port, heard):
    """A port whose one connection is passed on to `port`, and overheard."""

    def pump(source, target):
        with contextlib.suppress(OSError):
            while data := source.recv(1 << 16):
                heard.append(data)
                target.sendall(data)
            target.shutdown(socket.SHUT_WR)

    def serve():
        with listener.accept()[0] as near, socket.create_connection((LOOPBACK, port)) as far:
            (back := threading.Thread(target=pump, args=(far, near))).start()
            pump(near, far)
            back.join()

    with socket.create_server((LOOPBACK, 0)) as listener, ThreadPoolExecutor(1) as thread:
        thread.submit(serve)
        yield listener.getsockname()[1]


def test_the_secret_is_not_sent_and_a_proof_serves_once():
    heard = []
    with rank_0(Keys("job", SECRET)) as port, relay(port, heard) as near:
        join(1, near, Keys("job", SECRET))
    hello, prove, welcome, *_ = b"".join(heard).splitlines(keepends=True)
    assert not any(form in b"".join(heard) for form in (SECRET, SECRET.hex().encode())) and b"welcome" in welcome
    with rank_0(Keys("job", SECRET)) as port:
        with socket.create_connection((LOOPBACK, port)) as again, again.makefile("rb") as answers:
            again.sendall(prove)
            assert b"hello" in answers.readline() and b"refused" in answers.readline()
        join(1, port, Keys("job", SECRET))
        with pytest.raises(ConnectionRefusedError):  # the door has closed behind the last rank
            socket.create_connection((LOOPBACK, port))
    with socket.create_server((LOOPBACK, 0)) as impostor, ThreadPoolExecutor(1) as thread:
        knocking = thread.submit(knock, *impostor.getsockname(), Keys("job", SECRET), 20)
        with impostor.accept()[0] as link:
            link.sendall(hello)
            link.recv(1024)
            link.sendall(welcome)
            assert "does not know the job's secret" in str(knocking.exception())


def test_a_secret_is_named_by_a_variable_or_a_file_and_never_shown(monkeypatch):
    monkeypatch.setenv(access.SECRET, SECRET.decode())
    assert access.named_secret() == SECRET and "letters" not in str(_settings())
    Path("key").write_bytes(SECRET + b"\n")
    monkeypatch.setenv(access.SECRET_FILE, "key")
    with pytest.raises(UsageError, match="Unset one"):
        access.named_secret()
    monkeypatch.delenv(access.SECRET)
    assert access.named_secret() == SECRET
    for path, words in ("absent", "cannot read absent"), (os.devnull, "16 characters or more"):
        monkeypatch.setenv(access.SECRET_FILE, path)
        assert words in _settings().detail


def test_an_interface_is_named_by_its_name_address_or_network(monkeypatch):
    for spelling in "lo", "127.0.0.1", "127.0.0.0/8":
        monkeypatch.setenv(access.INTERFACE, spelling)
        assert access.named_interface() == ("lo", LOOPBACK)
    monkeypatch.setenv(access.INTERFACE, "absent0")
    with pytest.raises(UsageError, match=r"'absent0', but .* lo \(127.0.0.1\)"):
        access.named_interface()
