"""The commands that each example's docstring gives."""

import sys

import pytest

from tests.harness import Process, Redis


@pytest.mark.slow
@pytest.mark.parametrize(
    ("example", "arguments", "printed"),
    [
        ("order_import", ["{}/orders.csv", "{}/orders.db"], "Imported 100000 orders"),
        ("billing", ["2030-01"], "needs_review: 95 charges made\nTo review: billing 2030-01/30"),
    ],
)
def test_the_example_runs_as_it_says(request, tmp_path, example, arguments, printed):
    def start(name, *command):
        process = Process(
            name, [sys.executable, "-m", *command], tmp_path, {"REDIS_URL": redis.url}
        )
        request.addfinalizer(process.teardown)
        return process

    redis = Redis(tmp_path)
    request.addfinalizer(redis.teardown)
    start("worker", "celery", "-A", f"examples.{example}.app", "worker", "-c", "1")
    main = start("main", f"examples.{example}", *(part.format(tmp_path) for part in arguments))
    assert (main.wait(100), printed in main.logs()) == (0, True), main.logs()
