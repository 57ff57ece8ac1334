import sys

import pytest
import requests

from tests.harness import Process, Stack, free_port, wait_until


class Flower:
    """Flower under `-A`, with one worker that runs one task and holds the next in reserve."""

    def __init__(self, stack):
        port = free_port()
        self.stack, self.url = stack, f"http://127.0.0.1:{port}"
        self.http = requests.Session()
        self.http.trust_env = False
        command = [sys.executable, "-m", "celery", "-A", "tests.harness.app", "flower"]
        command += ["--address=127.0.0.1", f"--port={port}"]
        env = {**stack.env(), "FLOWER_UNAUTHENTICATED_API": "1"}
        process = stack.keep(Process("flower", command, stack.folder, env, "Connected to"))
        stack.worker("--task-events", concurrency=1, worker_prefetch_multiplier=4)
        process.ready()
        # Events that are sent before Flower listens are lost.
        wait_until(self._hears_events, what="Flower to hear events")

    def _hears_events(self):
        with self.stack.app.events.default_dispatcher(hostname="probe") as dispatcher:
            dispatcher.send("task-sent", uuid="probe", name="probe")
        return self.task("probe")

    def task(self, id):
        response = self.http.get(f"{self.url}/api/task/info/{id}", timeout=30)
        return response.json() if response.ok else {}

    def shows(self, result, state):
        wait_until(lambda: self.task(result.id).get("state") == state, what=f"Flower's {state}")
        return self.task(result.id)


@pytest.fixture(scope="session")
def shared_flower():
    with Stack("tests.cli.tasks") as stack:
        yield Flower(stack)


@pytest.fixture
def flower(shared_flower):
    shared_flower.stack.current()
    return shared_flower
