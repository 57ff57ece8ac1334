"""The command in a pseudo-terminal, where it uses colour, wraps lines and redraws."""

import contextlib
import os
import pty
import re
import subprocess
import sys
import threading

from tests.harness import wait_until
from tests.harness.processes import ROOT


class Terminal:
    def __init__(self, stack, *arguments, columns=80):
        ours, theirs = pty.openpty()
        env = {**os.environ, **stack.env(), "TERM": "xterm", "COLUMNS": str(columns), "LINES": "40"}
        env.pop("NO_COLOR", None)
        command = [sys.executable, "-m", "celery", "-A", "tests.harness.app", "budget", *arguments]
        self.process = subprocess.Popen(
            command, cwd=ROOT, env=env, stdin=theirs, stdout=theirs, stderr=theirs
        )
        os.close(theirs)
        self.raw = b""
        self._reader = threading.Thread(target=self._read, args=[ours])
        self._reader.start()

    def _read(self, descriptor):
        with contextlib.suppress(OSError):  # How Linux says that the other end has closed.
            while data := os.read(descriptor, 65536):
                self.raw += data
        os.close(descriptor)

    @property
    def text(self):
        return re.sub(r"\x1b\[[\d;?]*[a-zA-Z]", "", self.raw.decode(errors="replace"))

    def shows(self, text):
        wait_until(lambda: text in self.text, 60, f"{text!r} in the terminal")

    def wait(self):
        code = self.process.wait(60)
        self._reader.join()
        return code

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self.process.kill()
        self.wait()
