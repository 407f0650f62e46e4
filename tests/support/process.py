"""A server that a test starts, breaks and stops."""

import collections
import os
import signal
import socket
import subprocess
import sys

from tests.support import servers
from tests.support.waiting import until

_held_ports = collections.deque(maxlen=200)


def free_port():
    """A loopback port that no parallel test is given, even while its server is down."""
    holder = socket.socket()
    holder.bind(("127.0.0.1", 0))
    port = holder.getsockname()[1]
    if sys.platform == "linux":
        # A server may listen beside a socket that is only bound, if both set this option.
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        if len(_held_ports) == _held_ports.maxlen:
            _held_ports.popleft().close()
        _held_ports.append(holder)
    else:
        holder.close()
    return port


def listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


class Process:
    def __init__(self, command, log_path, env=None):
        self.command = [str(word) for word in command]
        self.log_path = log_path
        self.env = env or {}
        self.popen = None

    @property
    def running(self):
        return self.popen is not None and self.popen.poll() is None

    def log(self):
        return self.log_path.read_text(errors="replace")

    def spawn(self):
        servers.require()
        assert not self.running
        with self.log_path.open("ab") as log:
            self.popen = subprocess.Popen(
                self.command,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                cwd=self.log_path.parent,
                env=os.environ | self.env,
            )
        return self

    def until(self, predicate, timeout=30, what=None):
        """Wait for `predicate`, but fail at once, with the log, if this process ends."""

        def alive_and_true():
            assert self.running, f"{self.command[0]} ended; {self.log_path}:\n{self.log()[-3000:]}"
            return predicate()

        return until(alive_and_true, timeout, what or predicate)

    def signal(self, number):
        self.popen.send_signal(number)

    def freeze(self):
        self.signal(signal.SIGSTOP)

    def thaw(self):
        self.signal(signal.SIGCONT)

    def kill(self):
        if self.popen:
            self.popen.kill()
            self.popen.wait()

    def stop(self, timeout=30):
        """Send SIGTERM, and return the exit status. One that does not end in time is killed."""
        if not self.popen:
            return None
        self.popen.terminate()
        self.thaw()
        try:
            self.popen.wait(timeout)
        except subprocess.TimeoutExpired:
            self.kill()
        return self.popen.returncode
