"""Local processes with the interface that pytest-celery expects of a container."""

import contextlib
import os
import signal as signals
import socket
import subprocess
import time
from pathlib import Path

import redis

ROOT = Path(__file__).parents[2]


def wait_until(condition, timeout=30, what=None):
    """Return the condition's first true value."""
    give_up = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < give_up, f"Waited {timeout} s for {what or condition}"
        time.sleep(0.01)
    return value


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


class Process:
    """A command in a process group of its own, with its output in a file."""

    def __init__(self, name, command, folder, env=None, ready_log=None):
        self.name = self.id = name
        self.command, self.ready_log = [str(part) for part in command], ready_log
        self.env = {**os.environ, **(env or {})}
        self.log = Path(folder) / f"{name}.log"
        self.start()

    def start(self):
        self._logged = len(self.logs()) if self.log.exists() else 0
        with self.log.open("ab") as log:
            self.popen = subprocess.Popen(
                self.command,
                cwd=ROOT,
                env=self.env,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        self.pid = self.popen.pid

    def ready(self):
        def logged():
            assert self.status == "running", f"{self.name} exited:\n{self.logs()}"
            return self.ready_log is None or self.ready_log in self.logs()[self._logged :]

        return wait_until(logged, 90, f"{self.name} to be ready")

    @property
    def status(self):
        return "running" if self.popen.poll() is None else "exited"

    def logs(self):
        return self.log.read_text(errors="replace")

    def kill(self, signal="SIGKILL"):
        """SIGTERM and SIGQUIT go to the process, as from a supervisor; others to its group."""
        send = os.kill if signal in ("SIGTERM", "SIGQUIT") else os.killpg
        with contextlib.suppress(ProcessLookupError):
            send(self.pid, getattr(signals, signal))
        if signal == "SIGKILL":
            self.popen.wait()

    def wait(self, timeout=30):
        try:
            return self.popen.wait(timeout)
        except subprocess.TimeoutExpired as error:
            error.add_note(f"Its output ends:\n{self.logs()[-3000:]}")
            raise

    def restart(self, timeout=None):
        self.kill()
        self.start()
        self.ready()

    def reload(self):
        pass

    def teardown(self):
        self.kill()


class Redis(Process):
    def __init__(self, folder, *options, port=None, durable=False):
        self.port = port or free_port()
        self.url = f"redis://127.0.0.1:{self.port}/0"
        self.celeryconfig = {"url": self.url, "host_url": self.url}
        data = Path(folder) / f"redis-{self.port}"
        data.mkdir()
        command = ["redis-server", "--port", self.port, "--bind", "127.0.0.1", "--dir", data]
        command += ["--save", "", "--appendonly", "yes" if durable else "no", *options]
        super().__init__(data.name, command, folder, ready_log="Ready to accept connections")
        self.client = redis.Redis(port=self.port, host="127.0.0.1", decode_responses=True)
        self.ready()
