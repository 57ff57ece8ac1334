import gc
import sqlite3
import time
from contextlib import closing, suppress

import pytest

import budgeted_tasks as bt
from budgeted_tasks.clients.sqlite import bounded
from tests.clients.stops import after, cancel_now, cancelled, soft_limit, timed_out

ENDLESS = "WITH RECURSIVE c(n) AS (SELECT 1 UNION ALL SELECT n + 1 FROM c) SELECT {} FROM c"
COUNT = ENDLESS.format("count(*)")


@pytest.fixture
def connection(tmp_path):
    with closing(sqlite3.connect(tmp_path / "db", timeout=60)) as connection:
        connection.executescript("PRAGMA synchronous = OFF; CREATE TABLE items (n)")
        yield connection


@pytest.fixture
def locker(tmp_path, connection):
    with closing(sqlite3.connect(tmp_path / "db")) as other:
        other.execute("BEGIN IMMEDIATE")
        yield other


def assert_as_new(connection, items=()):
    assert not connection.in_transaction
    assert connection.execute("PRAGMA busy_timeout").fetchone() == (60_000,)
    assert [n for (n,) in connection.execute("SELECT n FROM items")] == list(items)


def test_the_deadline_ends_a_query(connection):
    with timed_out(), bounded(connection):
        connection.execute(COUNT)
    assert_as_new(connection)


def test_a_cancel_ends_a_write_and_undoes_it(connection):
    with cancelled(after(0.05)), bounded(connection), connection:
        connection.execute("INSERT INTO items VALUES (1)")
        connection.execute(f"INSERT INTO items {COUNT}")
    assert_as_new(connection)


def test_a_cancel_ends_the_reading_of_rows(connection):
    with cancelled(after(0.05)), bounded(connection):
        for _ in connection.execute(ENDLESS.format("n")):
            pass
    assert_as_new(connection)


def test_a_cursor_with_rows_left_does_not_keep_the_connection_interrupted(connection):
    with timed_out(), bounded(connection), connection:
        connection.execute("INSERT INTO items VALUES (1)")
        unfinished = connection.execute(ENDLESS.format("n"))
        unfinished.fetchone()
        connection.execute(COUNT)
    assert_as_new(connection)


def test_a_commit_after_the_stop_is_a_rollback(connection):
    with cancelled(), bounded(connection):
        connection.execute("INSERT INTO items VALUES (1)")
        cancel_now()
        connection.commit()
    assert_as_new(connection)


def test_swallowing_the_error_of_a_refused_statement_does_not_hide_the_stop(connection):
    connection.isolation_level = None
    with cancelled(), bounded(connection):
        cancel_now()
        with suppress(sqlite3.Error):
            connection.execute("INSERT INTO items VALUES (1)")
    assert_as_new(connection)


def test_shielded_statements_run_until_the_grace_is_over(connection):
    with cancelled(grace=0.5), bounded(connection):
        cancel_now()
        with bt.shield():
            with connection:
                connection.execute("INSERT INTO items VALUES (1)")
            connection.execute(COUNT)
    assert_as_new(connection, [1])


def test_a_block_in_a_stage_has_the_stages_limit(connection):
    with bt.budget(60), bounded(connection):
        with pytest.raises(bt.DeadlineExceeded), bt.stage("slow", 0.05), bounded(connection):
            connection.execute(COUNT)
        with connection:
            connection.execute("INSERT INTO items VALUES (1)")
    assert_as_new(connection, [1])


def test_the_deadline_ends_a_wait_for_a_lock(connection, locker):
    with timed_out(), bounded(connection), connection:
        connection.execute("INSERT INTO items VALUES (1)")
    assert_as_new(connection)


def test_a_later_wait_for_a_lock_gets_only_the_time_that_is_left(connection):
    with bt.budget(30), bounded(connection):
        time.sleep(0.05)
        left = bt.remaining()
        connection.execute("SELECT 1")
        assert connection.execute("PRAGMA busy_timeout").fetchone()[0] <= left * 1000 + 1


def test_a_shorter_timeout_of_the_users_gives_sqlites_error(connection, locker):
    connection.execute("PRAGMA busy_timeout = 20")
    with (
        bt.budget(60),
        pytest.raises(sqlite3.OperationalError, match="locked"),
        bounded(connection),
    ):
        connection.execute("INSERT INTO items VALUES (1)")


@pytest.mark.parametrize(
    ("pragma", "own"),
    [("PRAGMA busy_timeout = 20", 20), ("pragma main.BUSY_TIMEOUT(90000);", 90_000)],
)
def test_a_timeout_that_is_set_in_the_block_is_the_connections_own(connection, pragma, own):
    def in_force():
        return connection.execute("PRAGMA busy_timeout").fetchone()[0]

    with bt.budget(30), bounded(connection):
        connection.execute(pragma)
        assert 0 < in_force() <= min(own, 30_000)
    assert in_force() == own


def test_a_soft_time_limit_is_never_lost_in_the_trace_callback(connection, request):
    gc.disable()  # Python itself loses a signal's exception in a collected object's callbacks.
    request.addfinalizer(gc.enable)
    for _ in range(20):
        begun = []
        with soft_limit(begun.copy), bt.budget(10), bounded(connection):
            begun.append(True)
            while True:
                connection.execute("SELECT 1")
        assert_as_new(connection)


def test_the_connection_may_be_closed_in_the_block(connection):
    connection.row_factory = lambda *_: "a row"
    with bt.budget(30), bounded(connection), closing(connection):
        assert connection.execute("SELECT 1").fetchone() == "a row"


def test_outside_a_budget_the_connection_is_untouched(connection):
    traced = []
    connection.set_trace_callback(traced.append)
    with bounded(connection):
        connection.execute("SELECT 1")
    assert traced == ["SELECT 1"]


def test_other_objects_are_refused(connection):
    with pytest.raises(TypeError, match=r"got .*Cursor"), bounded(connection.cursor()):
        pass
