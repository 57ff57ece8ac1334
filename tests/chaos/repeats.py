"""The part of the checker that judges the stories: resumed tasks and ids that are sent again."""

import math
import re
from collections import Counter, defaultdict
from functools import partial
from itertools import pairwise

from . import losses
from .evidence import ERRORS, GOES_ON, OUTAGES, Task
from .faults import FORGETFUL
from .stories import LIVE
from .tasks import ITEMS


def check(checker):
    stories = defaultdict(list)
    for move in checker.entries["move"]:
        stories[move["story"]].append(move)
    for moves in stories.values():
        Story(checker, moves).check()


def counts(evidence):
    """What the resumes and the sends under a used id met."""
    resumes, reuses, cancelled = Counter(), Counter(), set()
    for move in evidence.entries["move"]:
        met, refused = [state for state in move["met"].values() if state], "refused" in move
        if move["do"] == "resume":
            resumes["refused" if refused else f"by the {move['by']}"] += 1
        elif move["do"] == "send" and met:
            state = "after a cancel" if move["story"] in cancelled else met[0]
            ended = state not in (*LIVE, "after a cancel")
            reuses["refused" if refused else "ended" if ended else state] += 1
        (cancelled.add if move["do"] == "cancel" else cancelled.discard)(move["story"])
    return resumes, reuses


class Story:
    def __init__(self, checker, moves):
        self.checker, self.require, self.moves = checker, checker.require, moves
        self.sends = [move for move in moves if move["do"] == "send"]
        self.tasks = {id: Task(id) for send in self.sends for id in send["met"]}
        for task in self.tasks.values():
            checker.join(task)
        self.quiet = checker.entries["stuck"][0]

    def check(self):
        stuck = [self.tasks[id] for id in self.quiet["ids"] if id in self.tasks]
        self.lost = any(losses.in_transit(self.checker, task) for task in stuck)
        reason = losses.IN_STORY
        if stuck and not self.lost:
            self.lost, reason = losses.story_lost_a_poll(self.checker, self.sends), losses.UNLOCK
        for task in stuck:
            if self.require(self.lost, "nobody hangs", task.id):
                self.checker.tolerated[reason].append(task.id)
        for move in self.moves:
            if "refused" in move:
                self.check_refusal(move)
            elif move["do"] != "cancel":
                for id in move["met"]:
                    self.check_answer(move, id)
        for send in self.sends:
            self.check_steps(send)
        for job in self.checker.entries["job"]:
            if job["workflow"] == self.moves[0]["story"]:
                self.checker.check_job(job, Counter(task.state for task in self.tasks.values()))
        for task in self.tasks.values():
            self.check_attempts(task)
            self.check_ending(task)

    def check_refusal(self, move):
        met, why, name = move["met"], move["refused"], f"{move['story']}#{move['number']}"
        if move["do"] == "send":
            live = any(state in LIVE for state in met.values())
            live = live or any(self.is_awaited(id, move) for id in met)
            self.require(live, "only a live id is refused", name, why)
            # A chord's members are sent one by one.
            ran = move["shape"] != "chord" and any(map(self.attempts_at, move["parts"]))
            self.require(not ran, "a refused send runs nothing", name)
            return
        unsettled = re.search("not settled yet|is stopping|LedgerUnavailable", why)
        faults = ("freeze", "kill worker", "stop", *OUTAGES)
        stalled = self.checker.faults(faults, move["began"] - self.checker.lease, move["time"])
        fair = any(state in (*LIVE, "completed") for state in met.values())
        fair = fair or ("went on without it" in why and any(map(self.died_handing_on, met)))
        is_polled = self.checker.setup == "rabbitmq" and self.sends[0]["shape"] == "chord"
        if is_polled and "a plain task that is still to run" in why:  # Its `chord_unlock`.
            members = {part["id"] for part in self.sends[0]["parts"][:-1]}
            fair = losses.was_still_polled(self.checker, members, move["began"])
            fair = fair or stalled or losses.story_lost_a_poll(self.checker, self.sends)
        self.require(fair or (unsettled and stalled), "a stopped task can be resumed", name, why)

    def died_handing_on(self, id):
        """Celery sends the next step before it stores a result. A resume starts from that step."""
        last = self.tasks[id].last
        return last and last.how == "return" and self.checker.went_down_at_its_end(last)

    def is_awaited(self, id, move):
        """On a database backend, a chord has yet to read its member's result from under the id."""
        chords = (send for send in self.sends if send["shape"] == "chord" and id in send["met"])
        return self.checker.setup == "rabbitmq" and any(
            all(attempt.began > move["began"] for attempt in self.attempts_at(send["parts"][-1]))
            for send in chords
            if send["number"] < move["number"]
        )

    def check_answer(self, move, id):
        """Celery keeps one result for each id, so a caller who is overtaken by a later move may get
        that one's. An earlier move's is always wrong."""
        number, name = move["number"], f"{id}#{move['number']}"
        answers = [each for each in self.checker.about("answer", id) if each["number"] == number]
        in_time = answers and (self.lost or answers[0]["time"] < self.quiet["time"])
        if not self.require(in_time, "every caller's wait ends", name):
            return
        error, text = answers[0]["error"], answers[0]["text"]
        since = [each for each in self.moves if each["number"] >= number]
        marks = [self.in_force_from(int(mark)) for mark in re.findall(r"#(\d+)", text)]
        if error == "ChordError":
            error = next(iter(re.findall(r"raised (\w+)", text)), error)
        if move["do"] == "resume" and error in (None, "Planned"):
            own = error is None  # Its message bears the first send's number, and it fails no more.
        elif marks:
            own = min(marks) >= number and (error or text.startswith(f"{id}#"))
        elif error == "DeadlineExceeded":
            own = any(each.get("budget") for each in since)
        elif error == "OutcomeUnknown":
            own = self.met_death(move, answers[0]) or self.was_cut_short(since)
        elif "another send took the id" in text:
            own = any(each["do"] == "send" for each in since[1:])
        else:
            own = error == "Cancelled" and self.lost  # By the driver, once all was quiet.
        own = own or (move["do"] == "resume" and self.died_handing_on(id))
        rule = "a caller gets its own send's result or a clear error"
        if (
            not own
            and move["do"] == "send"
            and move["time"] - move["began"] > self.checker.lease / 2
        ):
            self.checker.tolerated[losses.OUTWAITED].append(name)
            return
        self.require(own, rule, name, f"{error} {text}")

    def in_force_from(self, number):
        """A cancel of an id that was never sent is meant for that id's first send."""
        move = self.moves[number - 1]
        if move["do"] != "cancel" or any(move["met"].values()):
            return number
        sends = (
            s for s in self.sends if "refused" not in s and move["met"].keys() <= set(s["met"])
        )
        return next((send["number"] for send in sends), number)

    def met_death(self, move, answer):
        kinds = ("kill", "freeze worker", *OUTAGES)
        crashed = move["do"] == "send" and any(part["act"] == "crash" for part in move["parts"])
        return crashed or self.checker.faults(kinds, move["began"], answer["time"])

    def was_cut_short(self, moves):
        """A chord was refused at its second member, so its body waits for nothing."""
        return any("refused" in move and move.get("shape") == "chord" for move in moves)

    def attempts_at(self, part):
        attempts = self.tasks[part["id"]].attempts
        return [attempt for attempt in attempts if attempt.start["step"] == part["name"]]

    def check_steps(self, send):
        parts = send["parts"]
        for index, part in enumerate(parts):
            if send["shape"] == "chord":
                given = [[each["name"] for each in parts[:-1]]] if part is parts[-1] else []
            else:
                given = [parts[index - 1]["name"]] if index and send["shape"] != "group" else []
            attempts = self.attempts_at(part)
            for attempt in attempts:
                got = attempt.start["received"]
                if given and send["shape"] == "chord" and self.checker.setup == "rabbitmq":
                    got = [list(map(partial(self.as_first_sent, send), parts, got[0]))]
                self.require(got == given, "a step gets its own send's results", part["name"], got)
            for before, attempt in pairwise(attempts):
                asked = before.how in GOES_ON or self.checker.died(before)
                resumed = before.how != "return" and any(
                    move["do"] == "resume" and before.began < move["began"] < attempt.began
                    for move in self.moves
                )
                crashed = before.how == "crash"
                self.require(asked or resumed or crashed, "nothing runs twice", part["name"])
            self.check_progress(part, attempts)

    def as_first_sent(self, send, member, result):
        """As on stock Celery, a polled chord goes on if its failed or revoked member's id is sent
        again. And with no status to show that an id was used, its earlier success stays."""
        has_failed = all(attempt.how != "return" for attempt in self.attempts_at(member))
        dropped = self.checker.faults(FORGETFUL, self.sends[0]["began"], send["began"])
        excused = has_failed or (dropped and send["met"][member["id"]] is None)
        return member["name"] if excused and result.startswith(f"{member['id']}#") else result

    def check_progress(self, part, attempts):
        name, id = part["name"], part["id"]
        items, effects = (
            [entry for entry in self.checker.about(event, id) if entry["step"] == name]
            for event in ("item", "effect")
        )
        self.require(len(effects) <= 1, "no effect repeats", name)
        for attempt in attempts:
            # A loop confirms an item before it hands out the next.
            reached = max((e["item"] for e in items if e["time"] < attempt.began), default=0)
            own = [e["item"] for e in items if e["attempt"] == attempt.start["attempt"]]
            fresh = min(own, default=math.inf) >= reached or part["act"] == "hand over"
            self.require(fresh, "no confirmed item repeats", name)
        if part["kind"] == "resumable" and any(each.how == "return" for each in attempts):
            made = effects or any(e["step"] == name for e in self.checker.about("found", id))
            whole = len({entry["item"] for entry in items}) == ITEMS and made
            self.require(whole, "no item is skipped", name)

    def check_attempts(self, task):
        for before, attempt in pairwise(task.attempts):
            apart = before.end and before.end["time"] <= attempt.began
            apart = apart or self.checker.died(before)
            self.require(apart, "attempts never run side by side", task.id)

    def check_ending(self, task):
        """The id's status and its result are of one send: the last that was accepted."""
        accepted = [s for s in self.sends if task.id in s["met"] and "refused" not in s]
        if not accepted:
            return
        state, got = task.state, task.got
        if not self.require(state, "every id has a status", task.id):
            return
        if not self.require(state not in LIVE, "every task ends", task.id, state):
            return
        if state == "completed":
            last = self.sends[self.sends.index(accepted[-1]) :]  # With chords refused halfway.
            agree = got in [{"value": f"{task.id}#{send['number']}"} for send in last]
        elif state == "failed":
            agree = got.get("error") in (task.status["error"], "ChordError")
        else:
            agree = got == {"error": ERRORS.get(state)}
        self.require(agree, "status and backend agree", task.id, f"{state} but {got}")
