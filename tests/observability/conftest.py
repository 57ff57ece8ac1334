import json
import urllib.request

import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.harness import Stack, free_port, wait_until


class Observed(Stack):
    def __init__(self, **settings):
        wiring = ["tests.observability.wiring"]
        super().__init__("tests.observability.tasks", include=wiring, **settings)

    def worker(self, *options, env=None, **settings):
        self.port = free_port()
        env = {"TEST_METRICS_PORT": str(self.port), **(env or {})}
        return super().worker(*options, env=env, **settings)

    def written(self, kind):
        path = self.folder / f"{kind}.jsonl"
        return list(map(json.loads, path.read_text().split("\n")[:-1] if path.exists() else []))

    def logged(self, result, event):
        entries = self.written("logs")
        return [entry for entry in entries if (entry["id"], entry["event"]) == (result.id, event)]

    def ending(self, result):
        """The one log record of a task's ending, once all else has been told of it too."""
        self.settled(result)
        [entry] = wait_until(lambda: self.logged(result, "ending"))
        return entry

    def scrape(self):
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with opener.open(f"http://127.0.0.1:{self.port}/metrics", timeout=30) as response:
            families = text_string_to_metric_families(response.read().decode())
        samples = [sample for family in families for sample in family.samples]
        return [sample for sample in samples if sample.name.startswith("budgeted_tasks_")]

    def metric(self, name, **labels):
        return sum(
            sample.value
            for sample in self.scrape()
            if sample.name == f"budgeted_tasks_{name}" and labels.items() <= sample.labels.items()
        )


@pytest.fixture(scope="session")
def observed_stack():
    with Observed() as stack:
        stack.worker(concurrency=3)
        yield stack


@pytest.fixture
def observed(observed_stack):
    return observed_stack.current()


@pytest.fixture
def new_observed():
    with Observed() as stack:
        yield stack
