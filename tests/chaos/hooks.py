"""The part of the checker that judges hooks and error callbacks."""

from collections import defaultdict

from . import losses
from .plans import UNHOOKED


def check(checker, task):
    hooks = defaultdict(list)
    for call in checker.about("hook", task.id):
        hooks[call["name"]].append(call)
    errbacks = defaultdict(list)
    for call in checker.about("errback", task.id):
        errbacks[call["step"]].append(call)
    if checker.has_own_ending(task) and task.status["name"].removeprefix("chaos.") not in UNHOOKED:
        _check_which(checker, task, hooks)
    workflow = task.steps[0]["workflow"]
    # Celery itself calls the error callbacks that a plain task sets off, as it sees fit.
    judged = () if workflow in checker.with_plain_tasks else errbacks.values()
    for calls in (*hooks.values(), *judged):
        for call in calls:
            name = call.get("name", "errback")
            seen = call["tenant"] == workflow or _reports_a_failed_store(checker, task, call)
            rule = "hooks see the task's context" if call["tenant"] else "hooks get the message"
            checker.require(seen, rule, task.id, name)
        # As on stock Celery, an attempt has made its own calls even if its task was then queued
        # again. A task that came back has had two endings.
        calls = [call for call in calls if not _of_an_earlier_attempt(checker, task, call)]
        unexplained = [call for call in calls[:-1] if not _was_given_up(checker, call, calls[-1])]
        for call in unexplained[1:] if unexplained and checker.came_back(task) else unexplained:
            checker.require(False, "hooks run once", task.id, call.get("name", "errback"))


def _reports_a_failed_store(checker, task, call):
    """Celery does so after `task_postrun`. A worker waits for Redis unless it is shutting down."""
    return call.get("name") in ("on_failure", "task_failure") and any(
        attempt.start["pid"] == call["pid"]
        and attempt.how == "return"
        and losses.met_an_outage(checker, attempt)
        and checker.faults("stop", attempt.began, call["time"], attempt.start)
        for attempt in task.attempts
    )


def _was_given_up(checker, call, last):
    """Either worker was taken for dead, and the later one had all but made its call."""
    is_dead = checker.seemed_dead(call, call["time"] - 1, last["time"])
    return is_dead or checker.was_silent_for_dead(last, last["time"])


def _of_an_earlier_attempt(checker, task, call):
    return call.get("name") != "on_outcome" and any(
        attempt.start["pid"] == call["pid"]
        and attempt.how in ("return", "fail")
        and checker.died(attempt)
        and (attempt is not task.last or task.state in ("cancelled", "timed_out"))
        for attempt in task.attempts
    )


def _check_which(checker, task, hooks):
    def require(holds, rule):
        checker.require(
            holds, rule, task.id, f"{task.state} with {sorted(filter(hooks.get, hooks))}"
        )

    states = {call["state"] for call in hooks["on_outcome"]}
    if checker.came_back(task):
        require(states and states <= {"unknown", task.state}, "on_outcome tells the ending")
        return
    require(states == {task.state}, "on_outcome tells the ending")
    last = task.last
    if task.state == "completed":
        require(not hooks["task_revoked"], "only a cancel sends task_revoked")
        if not any(map(checker.died, task.attempts)):
            require(hooks["after_return"], "every ending calls after_return")
            require(not hooks["on_failure"], "a task that completed has not failed")
        return
    require(hooks["after_return"], "every ending calls after_return")
    require(
        bool(hooks["task_revoked"]) == (task.state == "cancelled"),
        "only a cancel sends task_revoked",
    )
    if task.state != "cancelled" or (last and last.how == "cancel" and not checker.died(last)):
        require(hooks["on_failure"], "a task that was stopped is one that raised")
        require(hooks["task_failure"], "a task that was stopped is one that raised")
    elif not task.status["attempts"]:
        require(not hooks["on_failure"], "a task cancelled before its start has not raised")
