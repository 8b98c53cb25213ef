"""What the stand-in runs on: sockets between the ranks, and a thread for each communicator's stream."""

import queue
import secrets
import sys
import threading
from concurrent.futures import Future
from multiprocessing.connection import Client, Listener


class Post:
    """Carries Python values between this job's ranks. Sending never waits for the reader."""

    def __init__(self, monitor, key):
        self._monitor, self._key, self._lock = monitor, key, threading.Lock()
        self._boxes, self._lines = {}, {}
        self._secret = secrets.token_hex(16)
        address = f"\0stand-in-{secrets.token_hex(8)}" if sys.platform == "linux" else None
        self._listener = Listener(address, "AF_UNIX", backlog=64, authkey=self._secret.encode())
        threading.Thread(target=self._accept, daemon=True).start()
        monitor.publish(f"{key}/{monitor.rank}", f"{self._secret} {address or self._listener.address}")
        self._addresses = [monitor.fetch(f"{key}/{rank}", "starting the stand-in") for rank in range(monitor.size)]

    def send(self, rank, topic, value):
        with self._lock:
            if rank not in self._lines:
                secret, address = self._addresses[rank].split(" ", 1)
                self._lines[rank] = Client(address, authkey=secret.encode())
            self._lines[rank].send(((self._monitor.rank, topic), value))

    def receive(self, rank, topic):
        return self._box((rank, topic)).get()

    def _box(self, key):
        return self._boxes.setdefault(key, queue.SimpleQueue())

    def _accept(self):
        while True:
            threading.Thread(target=self._read, args=(self._listener.accept(),), daemon=True).start()

    def _read(self, line):
        try:
            while True:
                key, value = line.recv()
                self._box(key).put(value)
        except (EOFError, OSError):
            pass


class Stream:
    """Runs jobs one after another. One that never ends holds up all later ones, as on a device."""

    def __init__(self):
        self._jobs = queue.SimpleQueue()
        threading.Thread(target=self._run, daemon=True).start()

    def submit(self, job):
        future = Future()
        self._jobs.put((job, future))
        return future

    def _run(self):
        while True:
            job, future = self._jobs.get()
            try:
                future.set_result(job())
            except (BrokenPipeError, ConnectionResetError):
                pass  # a peer has died, and a device would not notice
            except BaseException as error:
                future.set_exception(error)
            del job, future


def hang():
    threading.Event().wait()
