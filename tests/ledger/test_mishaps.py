"""Lost replies, unreadable values, silent workers and slow senders, one at a time."""

import json

import pytest

from budgeted_tasks._ledger.journaling import Journaling
from budgeted_tasks._ledger.ledger import BATCH
from budgeted_tasks._ledger.records import Terms, Ticket
from budgeted_tasks._scopes.lineage import tag_of

from .fake_queue import BLOCK, Step
from .stories import end, running, send, start, state
from .wire import PREFIX, parse

DAMAGE = {
    "no JSON": lambda row: "{not JSON",
    "no object": lambda row: "7",
    "another version": lambda row: json.dumps({**row, "v": 3}),
    "an unknown phase": lambda row: json.dumps({**row, "phase": "limbo"}),
    "a deadline of another type": lambda row: json.dumps({**row, "deadline": {}}),
    "no id": lambda row: json.dumps({name: row[name] for name in row.keys() - {"id"}}),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_an_unreadable_row_is_logged_and_set_aside_while_reaping_goes_on(world, damage, caplog):
    for id in "abc":
        send(world, id, budget=100)
    key, text = f"s:{tag_of('b')}", DAMAGE[damage](world.row("b"))
    world.wire.watcher = lambda script, repeat: None
    world.wire.client.set(PREFIX + key, text, keepttl=True)
    world.wait(3)
    assert {id: found.ending.state for id, found in world.queue.results.items()} == {
        "a": "timed_out",
        "c": "timed_out",
    }
    parts, lasting = parse(world.wire.dump())
    keys = parts[""]
    assert keys[f"unreadable:{key}"] == text
    assert not (lasting or key in keys or "agenda" in keys or world.wire.errors)
    assert [f"unreadable:{key}" in each.getMessage() for each in caplog.records] == [True]


def test_a_lost_reply_to_park_owes_one_attempt_and_keeps_the_chords_body_once(world):
    send(world, "a", "b", "c", name="late", chord=True)
    attempt = start(world)
    world.wire.losses.append("park")
    world.deliver(attempt.message, world.workers[1]).advance()
    assert not world.wire.losses
    assert [body["users"] for key, body in world.keys.items() if key.startswith("b:")] == ["2"]
    world.kill_process(attempt).advance()
    world.drain()
    assert (state(world, "c"), world.row("a")["attempts"]) == ("completed", 2)


def test_a_death_that_is_told_twice_counts_once(world):
    send(world, "a")
    attempt = world.deliver(world.queue.broker.pop(), world.workers[0])
    world.wire.losses += ["died", "died"]
    world.kill_process(attempt).advance()
    assert (world.row("a")["phase"], world.row("a")["deaths"]) == ("ready", 1)


def test_a_task_that_is_cancelled_while_the_reply_to_its_start_is_lost_does_not_run(world):
    send(world, "a")
    attempt = world.deliver(world.queue.broker.pop(), world.workers[0])
    world.wire.losses.append("start")
    while world.wire.losses:
        attempt.advance(1)
    world.cancel("a").advance()
    attempt.advance()
    assert not attempt.started
    world.drain()
    assert state(world, "a") == "cancelled"


def test_a_tasks_own_budget_does_not_run_while_the_reply_to_its_start_is_lost(world):
    send(world, "a")
    row, ledger = world.row("a"), world.queue.ledger
    ticket, terms = (
        Ticket(row["tag"], row["send"], row["try"], "attempt", "worker"),
        Terms(budget=50),
    )
    first = ledger.start(ticket, terms)
    world.wire.now += 1000
    again = ledger.start(ticket, terms)
    assert again.verdict == "run" and again.own >= first.own + 1000


def test_a_message_whose_process_died_before_its_body_outlasts_a_slow_reaper(world):
    send(world, "a")
    attempt = world.deliver(world.queue.broker.pop(), world.workers[0])
    world.wire.losses.append("start")
    while world.wire.losses:
        attempt.advance(1)
    world.kill_process(attempt).advance()
    again = start(world, worker=1)
    while not again.dead:  # No reaper comes for as long as it waits.
        world.wire.now += 250
        again.advance()
    world.drain()
    assert state(world, "a") == "completed"


def test_a_review_that_is_run_twice_is_recorded_once(world):
    attempt, ledger, tag = running(world, "a", name="resumable"), world.queue.ledger, tag_of("a")
    effect = {"key": "pay", "shown": "pay", "call": "first", "value": None}
    assert Journaling(ledger).effect(tag, attempt.id, "intend", "token", **effect).verdict == "new"
    end(world, attempt, "fails")
    world.wire.twice = True
    assert Journaling(ledger).review(tag, "pay", '"paid"', "ann").verdict == "done"
    (found,) = ledger.read([tag])
    assert ([review["by"] for review in found.reviews], found.doubts) == (["ann"], ())
    world.check()


@pytest.mark.parametrize("script", ["reap", "inherit", "message", "settled"])
def test_a_lost_reply_strands_no_batch(world, script):
    ids = [f"task {number}" for number in range(BATCH + 3)]
    world.wire.watcher, watcher = lambda script, repeat: None, world.wire.watcher
    for id in ids:
        send(world, id, f"after {id}", budget=500)
    world.queue.broker.clear()
    world.wire.losses.append(script)
    world.wait(5)
    assert not world.wire.losses
    watcher("reap", False)
    assert {row["phase"] for row in world.rows.values()} == {"done"}
    assert {state(world, id) for id in world.awaited} == {"timed_out"}
    assert not any("deaths" in row for row in world.rows.values())
    world.check()


def test_a_worker_keeps_the_rows_that_its_reaper_is_still_at(world):
    send(world, "a", budget=100)
    world.wire.now += 200
    worker = world.workers[0]
    world.reap(worker).advance(2)
    for _ in range(3):
        worker.presence.beat()
    assert world.row("a")["holder"] == worker.id


def test_a_cancel_reaches_every_task_of_a_large_block(world):
    for number in range(BATCH + 3):
        send(world, f"task {number}", in_block=True)
    world.queue.broker.clear()
    world.cancel(BLOCK)
    world.drain()
    assert {state(world, id) for id in world.awaited} == {"cancelled"}


@pytest.mark.parametrize(
    ("ticks", "connected", "phase"),
    [(3, False, "running"), (5, False, "done"), (22, True, "running"), (26, True, "done")],
)
def test_a_silent_worker_has_one_lease_or_six_while_it_is_connected(world, ticks, connected, phase):
    world.wait(5)
    world.stall(running(world, "a").worker, ticks, connected=connected)
    assert world.row("a")["phase"] == phase


def test_after_an_outage_every_worker_has_a_full_lease_to_come_back(world):
    worker = running(world, "a").worker
    world.wire.now += 60_000
    world.stall(worker, 3, connected=False)
    assert world.row("a")["phase"] == "running"
    world.wait(6)
    assert world.row("a")["phase"] == "running"


def test_a_heartbeat_says_whether_redis_sees_the_subscription(world):
    ledger = world.queue.ledger
    assert ledger.beat(world.workers[0].id, [], renews=0).heard
    assert not ledger.beat("a worker that has none", [], renews=0).heard


def test_a_refused_send_leaves_nothing(world):
    before = world.wire.dump()
    send(world, "a", "b", refused=True)
    assert world.wire.dump() == before


def test_a_step_that_ends_before_its_id_is_claimed_replaces_the_earlier_result(world):
    end(world, running(world, "b"))
    world.wire.losses.append("claim")
    send(world, "a", "b")
    assert not world.wire.losses
    attempt = start(world)
    world.wait(4)
    end(world, attempt, "fails")
    world.drain()
    assert state(world, "b") == "failed"


def test_a_step_that_ends_before_its_id_is_claimed_leaves_a_newer_send_alone(world):
    end(world, running(world, "a"))
    world.wire.losses.append("claim")
    send(world, "a", "b", budget=100)
    send(world, "b")
    world.drain()
    assert (state(world, "a"), state(world, "b")) == ("timed_out", "completed")


def test_a_step_that_ends_while_it_waits_for_its_id_does_not_get_that_attempts_death(world):
    stopping = running(world, "b")
    world.cancel("b").advance()
    call = world.call([Step("a", "early"), Step("b", "early")])
    world.wait(4)
    assert call.dead
    end(world, start(world), "fails")
    world.kill_process(stopping).advance()
    world.drain()
    assert state(world, "b") == "failed"
    assert world.queue.results["b"].result == world.row("a")["send"]


def test_a_large_cancel_holds_up_no_deadline(world):
    for number in range(3 * BATCH):
        send(world, f"task {number}", in_block=True)
    send(world, "a", budget=100)
    world.cancel(BLOCK).advance()
    for _ in range(3 * BATCH):
        start(world)  # Each is refused, and falls due.
    world.wire.now += 200
    world.reap(world.workers[0]).advance()
    assert state(world, "a") == "timed_out"
    world.drain()
    assert {state(world, id) for id in world.awaited - {"a"}} == {"cancelled"}


def test_a_start_that_takes_its_id_too_late_knows_that_its_message_came(world):
    end(world, running(world, "a"))
    world.wire.losses.append("claim")
    send(world, "a", budget=100)
    start(world)
    world.drain()
    assert state(world, "a") == "timed_out"
    assert "undelivered" not in world.row("a")


@pytest.mark.parametrize("calls", range(1, 8))
def test_a_slow_reaper_stores_no_ending_under_a_step_that_was_sent_again(world, calls):
    send(world, "a", "b")
    world.cancel("a").advance()
    reaper = world.spawn(lambda: world.workers[0].reaper.round(threads=False), world.workers[0])
    reaper.advance(calls)
    sender = world.call([Step("c", "early"), Step("b", "early")])
    sender.advance(10)
    reaper.advance()
    world.wait(1)
    assert world.row("b")["phase"] == "waiting" and "b" not in world.queue.results


@pytest.mark.parametrize("plan", ["retries", "is replaced by a chain"])
@pytest.mark.parametrize("whole_worker", [False, True])
def test_a_redelivery_runs_a_task_that_died_as_it_was_handing_on(world, plan, whole_worker):
    attempt = running(world, "a", name="late")
    world.end_body(attempt, plan).advance(2)  # The ledger has the new message, the broker has not.
    assert world.row("a")["try"] != attempt.message.try_
    if whole_worker:
        world.kill_worker(attempt.worker)
        world.queue.requeue(attempt.id)  # RabbitMQ does so at once.
    else:
        world.kill_process(attempt, requeues=True).advance()
    world.drain()
    assert (state(world, "a"), world.row("a")["attempts"]) == ("completed", 2)


def test_a_step_under_a_used_id_ends_if_its_sender_dies_before_the_broker_has_it(world):
    earlier = running(world, "b")
    world.cancel("b").advance()
    send(world, "a", "b")
    end(world, earlier, "obeys")
    world.wait(3)
    attempt = start(world)
    world.end_body(attempt, "completes").advance(2)
    assert (world.row("b")["phase"], world.queue.broker) == ("ready", [])
    world.kill_process(attempt).advance()
    world.drain()
    assert state(world, "b") == "unknown"


@pytest.mark.parametrize("id", ["a", "b"], ids=["the stopped step", "the step after it"])
def test_a_reaper_that_comes_back_during_a_claim_leaves_no_result_to_the_new_caller(world, id):
    send(world, "a", "b")
    world.cancel("a").advance()
    world.wire.now += 1500  # No reaper has been seen, so the sender waits for none.
    sender = world.call([Step(id, "early")])
    while id in world.queue.results:
        assert sender.can_run
        sender.advance(1)
    reaper = world.reap(world.workers[0])
    while id not in world.queue.results:
        assert reaper.can_run
        reaper.advance(1)
    sender.advance(1)
    world.wait(1)
    assert sender.dead and id not in world.queue.results
    world.drain()
    assert state(world, id) == "completed"


def test_a_step_that_was_sent_unrecorded_with_a_header_from_before_a_resume_does_not_run(world):
    attempt = running(world, "a", "b", name="resumable")
    end(world, attempt, "fails")
    world.resume("a").advance()
    stale = attempt.message.following(Step("b", "resumable"))._replace(try_=world.wire.now)
    world.deliver(stale, world.workers[1]).advance()
    assert world.row("b")["phase"] == "waiting"
    world.drain()
    assert (state(world, "b"), world.row("b")["attempts"]) == ("completed", 1)
