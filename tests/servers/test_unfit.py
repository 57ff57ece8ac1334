"""A worker refuses a Redis that will never do, and says why."""

import multiprocessing
import os
import re
import threading
from pathlib import Path

import pytest
import redis

import budgeted_tasks as bt
from budgeted_tasks._ledger import cluster, fitness
from budgeted_tasks._ledger.connection import Connection
from tests.celery.tasks import job
from tests.harness import Redis, free_port, wait_until
from tests.servers.tasks import charges

ROOT = Path(__file__).parents[2]
CELERYS_CHANNELS = ["resetchannels", "&celery-task-meta-*", "&/0.*"]


@pytest.fixture
def apart(own_stack):
    """The ledger has a Redis of its own."""
    stack = own_stack()
    stack.ledger = stack.keep(Redis(stack.folder))
    stack.connect(budget_redis_url=stack.ledger.url)
    return stack


def as_user(stack, *rules):
    stack.ledger.client.execute_command("ACL", "SETUSER", "shop", "on", ">secret", *rules)
    stack.connect(budget_redis_url=f"redis://shop:secret@127.0.0.1:{stack.ledger.port}/1")


def refusal(stack):
    worker = stack.worker(concurrency=1, wait=False)
    assert worker.container.wait(60) != 0
    assert "Traceback" not in worker.logs() and "secret" not in worker.logs()
    return worker.logs()


@pytest.mark.parametrize(
    ("rules", "named"),
    [
        (CELERYS_CHANNELS, "PUBLISH"),
        (["&*", "-@scripting"], "evalsha"),
        (["&*", "-hscan", "-rename"], "HSCAN, RENAME"),
        (["&*", "-subscribe"], "subscribe"),
    ],
)
def test_a_user_who_lacks_a_right_is_told_which_and_given_the_rules(apart, rules, named):
    as_user(apart, "~*", "+@all", *rules)
    said = refusal(apart)
    assert named in said and fitness.acl_for("budget:") in said


@pytest.mark.slow
def test_a_user_who_may_run_only_the_scripts_that_are_loaded_is_refused(apart):
    as_user(apart, "~*", "&*", "+@all")
    apart.worker(concurrency=1)
    as_user(apart, "-eval")
    assert "'eval'" in refusal(apart)


def test_a_replica_is_refused(apart):
    apart.ledger.client.replicaof("127.0.0.1", free_port())
    assert "It is a replica" in refusal(apart)


def test_a_user_with_just_the_documented_rules_can_do_everything(apart):
    page = (ROOT / "docs/redis.md").read_text()
    rules = re.search(r"ACL SETUSER budgets on >PASSWORD (.*?)\n```", page, re.DOTALL)[1].split()
    assert rules == fitness.acl_for("budget:").split()
    as_user(apart, *rules)
    apart.worker()
    charged, stopped = charges.delay(2), (job.si("hold") | job.si()).delay()
    apart.open(charged)
    assert charged.get(timeout=30) == 2
    apart.saw(stopped.parent, "holding")
    assert bt.cancel(stopped.id, wait=30).state == "cancelled"
    assert len(list(bt.find())) == 3
    # From Redis 7.2 on, redis-py's attempt to give its name is logged. It goes on without.
    assert {entry["object"] for entry in apart.ledger.client.acl_log()} <= {"client|setinfo"}


def test_the_probe_and_the_rules_name_every_command_of_the_scripts():
    def commands(text):
        calls = " ".join(re.findall(r"call\(([^,)]*)", text))
        return {name.lower() for name in re.findall(r"'([A-Z]+)'", calls)}

    lua = ROOT / "budgeted_tasks/_ledger/lua"
    used = set().union(*(commands(path.read_text()) for path in lua.rglob("*.lua")))
    allowed = set(re.findall(r"\+(\w+)", fitness.acl_for("")))
    probed = set(re.findall(r"(\w+) (?:k|c|numsub)\b", (lua / "probe.lua").read_text().lower()))
    assert used == allowed - {"eval", "evalsha", "select", "subscribe"}
    assert used - probed == {
        "time",
        "info",
    }  # Every script calls one, and can do without the other.


def test_an_outage_a_refusal_and_a_scripts_error_each_say_what_they_are(apart):
    client, connection = apart.ledger.client, apart.app.budgeted_tasks.ledger.connection
    client.config_set("maxmemory", 1)
    with pytest.raises(bt.LedgerUnavailable, match=r"refuses the call: .*maxmemory"):
        bt.cancel("some-id")
    client.config_set("maxmemory", 0)
    client.set("budget:i:all", "no index")
    assert bt.status("some-id") is None
    with pytest.raises(bt.LedgerUnavailable, match=r"script read\.lua has failed.*WRONGTYPE"):
        list(bt.find())
    assert not connection.is_down
    apart.ledger.kill()
    with pytest.raises(bt.LedgerUnavailable, match="Redis is unavailable"):
        bt.status("some-id")


def test_a_worker_starts_on_a_full_redis_and_its_tasks_run_once_there_is_room(apart):
    apart.ledger.client.config_set("maxmemory", 1)
    worker, result = apart.worker(concurrency=1), job.delay()
    wait_until(lambda: re.search(r"waits to start.*refuses the call.*maxmemory", worker.logs()))
    apart.ledger.client.config_set("maxmemory", 0)
    assert result.get(timeout=30) == "done"


def test_at_maxclients_a_result_waits_aloud_and_is_not_lost(own_stack):
    stack = own_stack()
    worker, client = stack.worker(concurrency=1), stack.redis.client
    result = (job.si("hold") | job.si()).delay()
    stack.saw(result.parent, "holding")
    stack.acknowledged()
    client.config_set("maxclients", 1)  # The pool process has yet to connect to the broker.
    stack.open(result.parent)
    wait_until(lambda: re.search(r"waits for Redis.*max number of clients", worker.logs()))
    client.config_set("maxclients", 1000)
    assert result.get(timeout=30) == "done"


def test_sigterm_ends_a_worker_whose_task_waits_for_redis(own_stack):
    stack = own_stack(
        result_backend_transport_options={"retry_policy": {"max_retries": 0}}, budget_lease=1
    )
    results = stack.keep(Redis(stack.folder))
    stack.connect(result_backend=results.url)
    worker, result = stack.worker(concurrency=1), job.delay("hold")
    stack.saw(result, "holding")
    results.kill()
    stack.open(result)
    worker.assert_log_exists("waits for Redis")
    worker.container.kill("SIGTERM")
    worker.container.wait(60)
    assert "waits no longer for Redis" in worker.logs()


def test_after_a_failover_that_keeps_its_clients_reaping_goes_on(apart):
    client = apart.ledger.client
    worker = apart.worker(concurrency=1)
    client.replicaof("127.0.0.1", free_port())
    worker.assert_log_exists("refuses the call")
    client.script_flush()
    client.replicaof("NO", "ONE")
    expired = job.apply_async(budget=0.5, queue=apart.idle_queue)
    with pytest.raises(bt.DeadlineExceeded):
        expired.get(timeout=30)


def test_the_errors_of_older_servers_are_told_apart_too():
    in_script = "Error running script (call to f_1): @user_script:9: @user_script: 9: "
    for text, trouble in {
        "-OOM command not allowed when used memory > 'maxmemory'.": "busy",
        "-READONLY You can't write against a read only replica.": "replica",
        "attempt to index a nil value": "script",
    }.items():
        assert fitness.trouble_of(redis.ResponseError(in_script + text)) == trouble


@pytest.mark.parametrize("kind", [redis.ConnectionError, redis.TimeoutError])
def test_a_redis_that_is_down_is_waited_for_whatever_its_host_is_called(kind):
    error = kind("Error 111 connecting to redis.shop.svc.cluster.local:6379. Connection refused.")
    assert fitness.fix_for(error, "budget:") is None
    assert "is unavailable" in fitness.describe(error, "probe")


def test_a_process_that_forks_while_it_first_asks_its_redis_can_still_ask(monkeypatch):
    asked, answered = threading.Event(), threading.Event()
    parent = os.getpid()

    def is_node(client):
        asked.set()
        return os.getpid() == parent and not answered.wait()

    monkeypatch.setattr(cluster, "is_node", is_node)
    client = redis.Redis(host="127.0.0.1", port=free_port())
    connection = Connection(client, prefix="p:", lease=1, retention=1, may_be_a_cluster=True)
    threading.Thread(target=lambda: connection.partitions, daemon=True).start()
    asked.wait()
    child = multiprocessing.get_context("fork").Process(target=lambda: connection.partitions)
    child.start()
    answered.set()
    child.join(30)
    child.kill()
    assert child.exitcode == 0
