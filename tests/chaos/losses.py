"""Explains a task that never ended, but only by evidence that stock Celery would lose it too."""

IN_TRANSIT = "lost by the broker, before kombu gave the message to Celery"
HALF_SENT = "never reached the broker, as its sender went down in the midst of the send"
PLAIN = "a plain task went down with its worker, or ended in an outage"
OVERWRITTEN = "Celery wrote a plain task's RETRY over the result of that retry"
UNLOCK = "Celery's chord_unlock, a plain task, went down with its worker"
SHUT_DOWN = "failed at storing its result, as its worker shut down during an outage"
OUTWAITED = "got an earlier send's result, whose worker stalled for longer than a send waits"
BEHIND = "waited on one of those"
IN_STORY = "steps of a story, one of whose messages the broker lost"


def explain(evidence, task, stuck):
    """The reason, or `None`. `stuck` has the ids that had not ended when all was quiet."""
    copies = evidence.history.messages[task.id]
    if not copies and (_half_sent(evidence, task) or _half_handed_on(evidence, task)):
        return HALF_SENT
    if task.plain and any(_cut_short(evidence, attempt) for attempt in task.attempts):
        return PLAIN
    if task.plain and _acknowledged_early(evidence, task):
        return PLAIN
    stored = [result["status"] for result in evidence.history.results[task.id]]
    if task.plain and stored[-1:] == ["RETRY"] and "SUCCESS" in stored:
        return OVERWRITTEN
    if in_transit(evidence, task):
        return IN_TRANSIT
    if copies and not (task.last and task.last.how == "replace"):
        return None
    if any(poll_was_lost(evidence, set(step["after"])) for step in task.steps):
        return UNLOCK
    for before in (evidence.tasks[id] for step in task.steps for id in step["after"]):
        # `find` does not list a plain step that is yet to be sent, or was sent in an outage.
        waits = before.id in stuck or (before.plain and not before.attempts)
        if waits and explain(evidence, before, stuck) not in (None, OVERWRITTEN):
            return BEHIND
        if before.plain and any(_cut_short(evidence, attempt) for attempt in before.attempts):
            return PLAIN
    return None


def _half_sent(evidence, task):
    """The send never returned, so no caller was given the id. If it raised in an outage, its sender
    went down before it could take the send back."""
    sender, attempt = evidence.sender_of(task.steps[0])
    if sender is None or evidence.was_sent(task.steps[0]["plan"]):
        return False
    if attempt.end:
        raised = attempt.how == "fail" and met_an_outage(evidence, attempt)
        return raised and evidence.went_down_at_its_end(attempt)
    return evidence.went_down(attempt.start, attempt.began, attempt.over + 0.3)


def _half_handed_on(evidence, task):
    """A plain step, whose row had gone when the budgeted step before it died sending it."""
    before = (evidence.tasks[id] for id in task.steps[0]["after"])
    return task.plain and any(
        each.state == "unknown"
        and each.last
        and each.last.how == "return"
        and evidence.went_down_at_its_end(each.last)
        for each in before
    )


def poll_was_lost(evidence, members):
    """Celery acknowledges each poll of a chord before that sends the next, or the body."""
    last = {poll["chord"]: poll for poll in evidence.entries["unlock"]}
    polls = [poll for poll in last.values() if members and members <= set(poll["members"])]
    fewest = min((len(poll["members"]) for poll in polls), default=0)
    innermost = (poll for poll in polls if len(poll["members"]) == fewest)  # A story has several.
    return any(_went_down_after(evidence, poll) for poll in innermost)


def was_still_polled(evidence, members, at):
    """Whether the chord's `chord_unlock` had yet to send its body."""
    polls = (poll for poll in evidence.entries["unlock"] if members <= set(poll["members"]))
    return any(poll["time"] > at - evidence.lease / 2 for poll in polls)


def story_lost_a_poll(evidence, moves):
    chords = (move["parts"] for move in moves if move.get("shape") == "chord")
    return any(poll_was_lost(evidence, {part["id"] for part in parts[:-1]}) for parts in chords)


def _went_down_after(evidence, ack):
    at, worker = ack["time"], {"worker": ack["worker"]}
    stalls = evidence.faults(("freeze", *evidence.celerys_outages), at, at + 1, worker)
    until = max([at, *(fault["ended"] for fault in stalls)]) + evidence.lease / 2
    return evidence.went_down(worker, at - evidence.lease / 2, until)


def _cut_short(evidence, attempt):
    """Stock Celery does not notice a dead worker, nor wait for Redis after a task's body."""
    return met_an_outage(evidence, attempt) or evidence.went_down_at_its_end(attempt)


def met_an_outage(evidence, attempt):
    at = attempt.end and attempt.end["time"]
    return at and evidence.faults(evidence.celerys_outages, at - 0.1, at + 0.5, attempt.start)


def failed_twice(evidence, task):
    """If Celery cannot store a plain task's failure, or its process dies just then, it stores that
    new error for the task and for the steps after it. So it is for any task at a shutdown."""
    before = (evidence.tasks[id] for step in task.steps for id in step["after"])
    return not task.attempts and any(
        any(_cut_short(evidence, attempt) for attempt in each.attempts)
        if each.plain and each.attempts
        else gave_up_waiting(evidence, each) or failed_twice(evidence, each)
        for each in before
    )


def gave_up_waiting(evidence, task):
    """Stock Celery does not wait at all."""
    last = task.last
    if not (task.state == "failed" and last and last.how == "return" and "error" in task.got):
        return False
    shuts_down = evidence.faults("stop", last.end["time"], task.ended, last.start)
    return shuts_down and met_an_outage(evidence, last)


def in_transit(evidence, task):
    """Whether a fault fell between Redis's handing out a message and kombu's noting it, and no
    worker has had a copy since. Stock Celery loses such a message too."""
    copies = evidence.history.messages[task.id]
    done = {ack["gen"] for ack in evidence.about("ack", task.id) if not task.plain}
    for copy in copies:
        if "popped" in copy and "noted" not in copy and copy["gen"] not in done:
            # The pop's time is rounded down. A frozen worker's open fetch still pops a message.
            at = copy["popped"]
            frozen = evidence.faults("freeze worker", at, at + 1)
            until = max([at + 1, *(fault["ended"] for fault in frozen)]) + 0.5
            if evidence.faults(("kill worker", "stop", *evidence.celerys_outages), at - 1, until):
                return True
    return False


def _acknowledged_early(evidence, task):
    """Celery acknowledges a plain task before it starts it."""
    for ack in evidence.about("ack", task.id)[len(task.attempts) :]:
        worker, at = {**ack, "pid": ack["group"]}, ack["time"]
        stalls = evidence.faults(("freeze", *evidence.celerys_outages), at, at + 0.5, worker)
        until = max([at, *(fault["ended"] for fault in stalls)]) + 1
        if evidence.went_down(worker, at - 0.1, until):
            return True
    return False
