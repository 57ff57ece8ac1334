import signal
import sys

import pytest

import budgeted_tasks as bt
from tests.cli.tasks import quick
from tests.cli.terminal import Terminal
from tests.harness import Process, wait_until


def test_watch_draws_a_task_until_it_ends(shop, running):
    result = running()
    with Terminal(shop, "watch", result.id.upper()) as terminal:
        for live in ("━━━━━━", "save 2/4", " left", "safe point"):
            terminal.shows(live)
        bt.cancel(result.id, reason="wrong file")
        assert terminal.wait() == 0
    assert "cancelled" in terminal.text and "wrong file" in terminal.text


def piped(stack, *arguments):
    command = [sys.executable, "-m", "celery", "-A", "tests.harness.app", "budget", "watch"]
    return stack.keep(Process("watch", [*command, *arguments], stack.folder, stack.env()))


def test_in_a_pipe_watch_prints_each_change_once_until_ctrl_c(shop, running, only_mine):
    result, watch = running(), piped(shop, only_mine)
    wait_until(lambda: "running" in watch.logs())
    shop.open(result)
    wait_until(lambda: "completed" in watch.logs())
    watch.popen.send_signal(signal.SIGINT)
    assert watch.wait() == 0
    assert [line.split()[1:3] for line in watch.logs().splitlines()] == [
        [f"shop.import_orders[{result.id}]", "running:"],
        [f"shop.import_orders[{result.id}]", "completed:"],
    ]


@pytest.mark.slow
def test_watch_outlasts_a_restart_of_redis(new_stack):
    stack = new_stack("tests.cli.tasks", durable=True)
    result = quick.delay()
    watch = piped(stack, result.id)
    wait_until(lambda: "queued" in watch.logs())
    stack.redis.kill()
    wait_until(lambda: "unavailable" in watch.logs())
    stack.redis.restart()
    bt.cancel(result.id)
    assert watch.wait() == 0
    assert "cancelled" in watch.logs().splitlines()[-1]
