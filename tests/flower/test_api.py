"""Through the calls that Flower's buttons make."""

import pytest

import budgeted_tasks as bt
from tests.cli.tasks import import_orders, quick


def revoke(flower, result, *, terminate):
    url = f"{flower.url}/api/task/revoke/{result.id}"
    flower.http.post(url, {"terminate": str(terminate).lower()}, timeout=30).raise_for_status()


def test_revoke_and_terminate_stop_tasks_cleanly_and_flower_learns_why(flower):
    stack, running = flower.stack, import_orders.delay()
    pid = stack.saw(running, "holding")["pid"]
    queued = import_orders.delay()
    flower.shows(queued, "RECEIVED")

    revoke(flower, queued, terminate=False)
    assert "was cancelled: revoked" in flower.shows(queued, "REVOKED")["exception"]
    revoke(flower, running, terminate=True)
    assert "was cancelled: terminated" in flower.shows(running, "REVOKED")["exception"]

    after = import_orders.delay()
    stack.open(after)
    assert stack.saw(after, "cleanup")["pid"] == pid
    flower.shows(after, "SUCCESS")
    assert (stack.events(running), stack.events(queued)) == (["holding", "cleanup"], [])
    for result in (running, queued):
        # The revoked message has been through the pool since.
        assert flower.task(result.id)["state"] == "REVOKED"
        with pytest.raises(bt.Cancelled):
            result.get(timeout=30)


def test_flower_learns_whose_limit_fired(flower):
    exception = flower.shows(import_orders.delay(budget=0.1), "FAILURE")["exception"]
    assert exception.startswith("DeadlineExceeded(")
    assert 'ran out of the 0.1 s budget of stage "save"' in exception


def test_flower_learns_of_a_task_that_timed_out_in_the_queue(flower):
    result = quick.apply_async(queue=flower.stack.idle_queue, budget=0.1)
    assert "the shared deadline had run out" in flower.shows(result, "FAILURE")["exception"]
