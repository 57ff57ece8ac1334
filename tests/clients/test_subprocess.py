import os
import subprocess
import sys

import psutil
import pytest

import budgeted_tasks as bt
from budgeted_tasks.clients import subprocess as client
from budgeted_tasks.clients.subprocess import run
from tests.clients.stops import cancel_now, cancelled, soft_limit, timed_out
from tests.harness import wait_until


class Family:
    """A shell command that starts a grandchild, and writes down both pids."""

    def __init__(self, folder):
        self.file = folder / "pids"

    def command(self, first=":", last="wait"):
        script = f'{first}; sleep 60 >/dev/null & echo $$ $! > "$0.new"; mv "$0.new" "$0"; {last}'
        return ["sh", "-c", script, str(self.file)]

    def started(self):
        return self.file.exists()

    def alive(self):
        return [pid for pid in map(int, self.file.read_text().split()) if is_alive(pid)]


def is_alive(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


DEAF = "trap '' TERM"


@pytest.fixture
def family(tmp_path):
    return Family(tmp_path)


@pytest.mark.parametrize(
    "options",
    [{}, {"capture_output": True}, {"start_new_session": True}, {"process_group": 0}],
    ids=str,
)
def test_a_cancel_ends_the_command_and_its_grandchild(family, options):
    with cancelled(family.started):
        run(family.command(), **options)
    assert family.alive() == []


def test_the_deadline_ends_the_command(family):
    with timed_out(1):
        run(family.command(), timeout=60)
    assert family.alive() == []


def test_term_comes_first_and_output_is_read_while_the_command_cleans_up(family, tmp_path):
    # A shell's child can lose a TERM that comes before its exec, so the trap ends that child.
    cleanup = f"trap 'head -c 1000000 /dev/zero; touch {tmp_path}/clean; kill -9 $!; exit' TERM"
    with cancelled(family.started, grace=60):
        run(family.command(cleanup), capture_output=True)
    assert (tmp_path / "clean").exists()


@pytest.mark.parametrize("platform", [sys.platform, "darwin"], ids=["here", "with ps"])
def test_what_ignores_term_is_killed_before_the_call_ends(family, monkeypatch, platform):
    if platform == "darwin" and not os.path.exists("/bin/ps"):
        pytest.skip("needs /bin/ps")
    monkeypatch.setattr(client, "sys", type("sys", (), {"platform": platform}))
    with cancelled(family.started, grace=0.2):
        run(family.command(DEAF))
    assert family.alive() == []


def test_a_command_that_makes_its_own_group_is_ended_too(family):
    regroup = "import os, sys; os.setsid(); os.execvp('sh', sys.argv[1:])"
    with cancelled(family.started):
        run([sys.executable, "-Sc", regroup, *family.command()])
    assert family.alive() == []


def test_a_daemon_that_keeps_the_pipes_does_not_hold_the_task(family):
    daemon = "import subprocess, sys; subprocess.Popen(sys.argv[1:], start_new_session=True)"
    try:
        with cancelled(family.started):
            run([sys.executable, "-Sc", daemon, *family.command()], capture_output=True)
        assert family.alive()
    finally:
        for pid in family.alive():
            os.kill(pid, 9)


def test_what_a_finished_command_leaves_behind_is_ended(family):
    with bt.budget():
        assert run(family.command(last="exit 3")).returncode == 3
    assert family.alive() == []


def test_a_shorter_timeout_gives_the_standard_error_with_the_output(family):
    with bt.budget(60), pytest.raises(subprocess.TimeoutExpired) as caught:
        run(family.command("echo begun"), timeout=1, capture_output=True)
    assert (caught.value.stdout, caught.value.timeout) == (b"begun\n", 1)
    assert family.alive() == []


def test_a_soft_time_limit_ends_the_group(family):
    with soft_limit(family.started), bt.budget():
        run(family.command())
    assert family.alive() == []


def test_nothing_starts_after_a_stop_except_under_a_shield(tmp_path):
    with cancelled():
        cancel_now()
        with bt.shield():
            run(["touch", tmp_path / "shielded"])
        run(["touch", tmp_path / "late"])
    assert os.listdir(tmp_path) == ["shielded"]


@pytest.mark.parametrize("options", ["", "start_new_session=True"])
def test_the_group_dies_with_a_killed_caller_even_if_a_fork_of_it_lives(family, options):
    program = f"""
import os, sys, threading, time
import budgeted_tasks as bt
from budgeted_tasks._scopes.scope import current
from budgeted_tasks.clients.subprocess import run

def fork():
    sys.stdin.readline()
    while not state.writes_sent:  # Until the lifeline has been told of a new session.
        time.sleep(0.001)
    print(flush=True) if os.fork() else (sys.stdin.read(), os._exit(0))

with bt.budget():
    state = current.get().run
    threading.Thread(target=fork).start()
    run(sys.argv[1:], {options})
"""
    command = [sys.executable, "-c", program, *family.command(DEAF)]
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0
    ) as caller:
        wait_until(family.started)
        caller.stdin.write(b"\n")
        caller.stdout.readline()
        caller.kill()
        wait_until(lambda: not family.alive())


def outcome(function, *args, **kwargs):
    try:
        return vars(function(*args, **kwargs))
    except Exception as error:
        return type(error), str(error), vars(error)


@pytest.mark.parametrize(
    ("command", "options"),
    [
        (["cat"], {"input": "é" * 200_000, "capture_output": True, "encoding": "utf-8"}),
        ("echo $A; pwd", {"shell": True, "env": {"A": "b"}, "cwd": "/", "stdout": subprocess.PIPE}),
        ("echo no >&2; exit 2", {"shell": True, "check": True, "capture_output": True}),
        ("kill -TERM $$", {"shell": True}),
        (["true"], {"preexec_fn": os.setsid}),
        (["no-such-command-here"], {}),
        (["cat"], {"input": b"", "stdin": subprocess.PIPE}),
        (["true"], {"capture_output": True, "stdout": subprocess.PIPE}),
    ],
    ids=range(8),
)
def test_results_and_errors_are_the_standard_ones_and_nothing_leaks(command, options):
    me = psutil.Process()
    descriptors, children = me.num_fds(), set(me.children())
    with bt.budget(60):
        ours = outcome(run, command, **options)
    assert ours == outcome(subprocess.run, command, **options)
    assert me.num_fds() <= descriptors
    assert set(me.children()) <= children


def test_outside_a_budget_the_command_stays_in_our_group():
    show = [sys.executable, "-Sc", "import os; print(os.getpgrp())"]
    assert int(run(show, capture_output=True).stdout) == os.getpgrp()


def test_joining_another_group_is_refused():
    with bt.budget(), pytest.raises(ValueError, match="process_group must be None or 0"):
        run(["true"], process_group=12345)
