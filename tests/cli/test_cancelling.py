import uuid

import pytest
from celery import group

import budgeted_tasks as bt
from tests.cli.tasks import quick


def state(result):
    return bt.status(result.id).state


def test_the_real_command_stops_a_running_task(shop, running):
    result = running()
    done = shop.celery("budget", "cancel", "--reason", "wrong file", "--wait=1m", input=result.id)
    assert (done.returncode, done.stdout) == (0, f"shop.import_orders[{result.id}] cancelled\n")
    assert shop.events(result) == ["holding", "cleanup"]
    with pytest.raises(bt.Cancelled, match="wrong file"):
        result.get(timeout=30)


def test_cancel_says_what_really_happened_to_each(shop, cli, queued, running):
    waiting, busy, over = queued(), running(safe=False), shop.settled(quick.delay())
    made_up = str(uuid.uuid4())
    lines = cli("cancel", waiting, busy, over, made_up, code=1).stdout.splitlines()
    assert lines[0] == f"shop.quick[{waiting.id}] cancelled before it started"
    assert lines[1].startswith(f"shop.import_orders[{busy.id}] is stopping on worker1@")
    assert lines[2].startswith(f"shop.quick[{over.id}] had already ended: completed")
    assert lines[3].startswith(f"{made_up} has no record. The cancel is stored")
    assert [state(waiting), state(busy), state(over)] == ["cancelled", "stopping", "completed"]


def test_the_cancel_of_an_id_with_no_record_meets_the_task_later(shop, cli):
    id = str(uuid.uuid4())
    cli("cancel", id.upper(), "--wait", "10m", code=1)
    shop.reaches(quick.apply_async(task_id=id), "cancelled")


def test_a_wait_that_runs_out_is_an_error_and_force_then_ends_the_task(cli, running):
    result = running(safe=False)
    said = cli("cancel", result, "--wait", "50ms", code=1).stdout
    assert "is still stopping after 50ms" in said and "add --force" in said
    assert "] cancelled" in cli("cancel", result, "--force", "--wait", 30).stdout


def test_a_cancel_by_label_shows_the_count_and_asks(shop, cli, queued, running, mine, only_mine):
    ours = [queued(labels={"customer": 42}), running(labels={"customer": 42})]
    other = queued(labels={"customer": 7})
    shop.settled(quick.apply_async(labels={**mine, "customer": 42}))
    command = ["cancel", only_mine, "--label", "customer=42", "--wait", 30]
    for answer in ("n\n", "\n", ""):
        assert "Found 2 tasks: 1 queued, 1 running" in cli(*command, input=answer, code=1).stdout
        assert list(map(state, ours)) == ["queued", "running"]
    cli(*command, input="Y\r\n")
    assert list(map(state, [*ours, other])) == ["cancelled", "cancelled", "queued"]
    assert "No queued or running task matches" in cli(*command).stdout


def test_yes_skips_the_question(cli, queued, only_mine):
    wanted, other = queued("shop.broken"), queued()
    assert "?" not in cli("cancel", "--name", "shop.broken", only_mine, "--yes").stdout
    assert [state(wanted), state(other)] == ["cancelled", "queued"]


def test_a_groups_id_cancels_its_members(shop, cli):
    result = group([quick.si().set(queue=shop.idle_queue)] * 3).delay()
    assert cli("cancel", result, "--wait", 30).stdout == f"{result.id} cancelled (3 cancelled)\n"


TYPED = {
    "upper case": lambda id: id.upper(),
    "spaces and CRLF": lambda id: f" \xa0{id}\t\r\n",
    "quotes": lambda id: f'"{id}",',
    "curly quotes": lambda id: f"\u201c{id}\u201d",
    "a Python list": lambda id: repr([id]),
    "no hyphens": lambda id: id.replace("-", ""),
    "name and id": lambda id: f"shop.quick[{id}]",
    "a result's repr": lambda id: f"<AsyncResult: {id}>",
    "a log line": lambda id: (
        f"celery[812]: [2026-01-05 09:00:00,1: INFO/MainProcess] Task shop.quick[{id}] received"
    ),
}


@pytest.mark.parametrize("way", TYPED)
def test_an_id_is_read_as_typed(cli, queued, way):
    argument, piped = queued(), queued()
    assert cli.json("show", TYPED[way](argument.id))["id"] == argument.id
    cli("cancel", TYPED[way](argument.id), "-", input="\ufeff" + TYPED[way](piped.id))
    assert [state(argument), state(piped)] == ["cancelled", "cancelled"]


def test_an_id_of_the_callers_own_making_is_taken_literally_first(cli, queued, mine):
    id = f"Order [7], {mine['run']}"
    wanted, other = queued(task_id=id), queued(task_id=id.lower())
    cli("cancel", id)
    assert [state(wanted), state(other)] == ["cancelled", "queued"]


def test_standard_input_takes_lists_blank_lines_and_repeats(cli, queued):
    a, b, c = (queued().id for _ in range(3))
    said = cli("cancel", input=f"{a}, {b}\r\n\r\n{c}\r{a.upper()}").stdout
    assert said.splitlines() == [
        f"shop.quick[{id}] cancelled before it started" for id in (a, b, c)
    ]


def test_ls_feeds_cancel(cli, queued, only_mine):
    results = [queued(), queued()]
    cli("cancel", input=cli("ls", "--quiet", only_mine).stdout)
    assert list(map(state, results)) == ["cancelled", "cancelled"]


@pytest.mark.parametrize(
    "line",
    ["ID STATE", f"{uuid.UUID(int=1)} follows b[{uuid.UUID(int=2)}]", "x" * 10**6, "a\0b"],
    ids=["words", "two tasks", "long", "binary"],
)
def test_a_line_that_names_no_one_id_cancels_nothing(cli, queued, line):
    result = queued()
    said = cli("cancel", input=f"{result.id}\n{line}\n", code=1).stderr
    assert said.startswith("Error: Line 2: ") and len(said) < 200
    assert state(result) == "queued"


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        (["--yes"], "Give ids"),
        (["--yes", "--name", " "], "one task's name"),
        (["x", "--name", "shop.quick"], "not both"),
        (["x", "--wait", "soon"], "'soon' is no duration"),
        (["x", "--reason", "r" * 501], "at most 500 characters"),
    ],
)
def test_a_bad_request_is_refused(cli, arguments, said):
    done = cli("cancel", *arguments, code=None)
    assert done.exit_code != 0 and said in done.stderr
