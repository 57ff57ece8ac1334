"""The ledger's scripts on a real Redis, in any order, against a plain model."""

import json
import math
from collections import Counter, defaultdict

import redis
from hypothesis import HealthCheck, seed, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    rule,
    run_state_machine_as_test,
)

from budgeted_tasks._ledger.ledger import Kept, Ledger, present
from budgeted_tasks._scopes.lineage import tag_of

from .model import LEASE, SCOPES, Model

OWNERS = ("one", "two")
MESSAGE = Kept(b"message", b"chord body", whole=True)
NOW = "local now = time[1] * 1000 + math.floor(time[2] / 1000)"

owners, budgets = st.sampled_from(OWNERS), st.sampled_from([math.inf, math.inf, 0, 4000, 30_000])
#: Picks one of whatever there is to pick from. Small numbers pick the latest.
picks = st.integers(0, 3)


class SetClock(redis.Redis):
    """Its scripts take the time as an argument, so that leases lapse when the test says."""

    def register_script(self, script):
        assert NOW in script
        return super().register_script(script.replace(NOW, "local now = args.now"))


class Transitions(RuleBasedStateMachine):
    def __init__(self, ledger, pubsub, names, seen):
        super().__init__()
        self.ledger, self.redis, self.pubsub, self.seen = ledger, ledger.client, pubsub, seen
        self.redis.flushall()
        self.model, self.names = Model(now=2 * 10**12), ledger.announce(names)
        #: Every message that was sent, and every attempt that began. Any of them may turn up late.
        self.messages, self.attempts = [], []
        self.set_connection("one", True)
        self.set_connection("two", False)

    def run(self, script, *kept, **args):
        """The model goes second, at the same time."""
        self.model.now += 1
        reply = self.ledger.run(script, *kept, now=self.model.now, **args)
        self.seen.add((script, reply.get("verdict")))
        return reply

    def fields(self, id, deadline, since=0):
        scopes = [("b" if name == "block" else "c") + tag_of(name) for name in SCOPES[id]]
        return present(
            id=id,
            tag=tag_of(id),
            name=f"task {id}",
            kind="budgeted",
            scopes="".join(scopes),
            chain=tag_of(SCOPES[id][-1]),
            labels={"team": "a"} if id == "alone" else None,
            deadline=None if deadline == math.inf else deadline,
            since=since or None,
        )

    def publish(self, id, how, expect, deadline=None, **args):
        known = self.model.tasks.get(id)
        fields = (
            self.fields(id, deadline) if deadline else self.fields(id, known.deadline, known.since)
        )
        task = {**fields, "gen": self.model.now + 1}
        reply = self.run("publish", MESSAGE, task=task, how=how, **args)
        assert reply["verdict"] == expect()
        if reply["verdict"] == "send":
            self.messages.append((id, reply["gen"]))

    def pick(self, items, index, which=lambda *_: True):
        items = [item for item in items if which(*item)]
        return items[-1 - index % len(items)] if items else None

    @initialize(limits=st.tuples(budgets, budgets, budgets))
    def begin(self, limits):
        """With attempts under way, which is where most can go wrong."""
        for id, budget, owner in zip(
            ("alone", "member", "first"), limits, OWNERS * 2, strict=False
        ):
            self.call(id, budget)
            self.start(0, owner)

    @rule(id=st.sampled_from(["first", "member", "alone"]), budget=budgets)
    def call(self, id, budget):
        tasks, deadline = self.model.tasks, self.model.now + budget
        ids = [id, "next"] if id == "first" else [id]
        if all(tasks[id].final and not tasks[id].unsettled for id in ids if id in tasks):
            steps = [self.fields("next", deadline)] if id == "first" else None
            expect = lambda: self.model.call(id, deadline)  # noqa: E731
            self.publish(id, "call", expect, deadline, steps=steps, origin=tag_of(id))
            # What belongs to an earlier life of an id is the subject of tests with real workers.
            self.attempts = [attempt for attempt in self.attempts if attempt[0] not in ids]
            self.messages = [(i, gen) for i, gen in self.messages if i not in ids[1:]]

    @rule()
    def send_the_next_step(self):
        self.publish("next", "step", self.model.step)

    @rule(index=picks, then_finish=st.booleans())
    def retry(self, index, then_finish):
        tasks = self.model.tasks
        if found := self.pick(self.attempts, index, lambda id, *_: tasks[id].state != "queued"):
            id, _, attempt, _ = found
            self.publish(
                id, "retry", lambda: self.model.retry(id, attempt), attempt=attempt, same=True
            )
            if then_finish:  # As after `replace`, where the body seems to have completed.
                self.end(found, "completed", settled=True, resend=False)

    @rule(index=picks)
    def resend(self, index):
        if found := self.pick(self.model.tasks.items(), index, lambda _, task: task.lease):
            self.publish(found[0], "resend", lambda: self.model.resend(found[0]), same=True)

    @rule(index=picks, owner=owners)
    def start(self, index, owner):
        if found := self.pick(self.messages, index, self.is_on_record):
            (id, gen), attempt = found, f"attempt {self.model.now}"
            args = {"tag": tag_of(id), "gen": gen, "attempt": attempt, "owner": owner}
            verdict = self.run("start", **args)["verdict"]
            assert verdict == self.model.start(id, gen, attempt, owner)
            if verdict == "run":
                self.attempts.append((id, gen, attempt, owner))
                assert self.run("start", **args)["verdict"] == "run"  # As after a lost reply.

    def is_on_record(self, id, gen):
        """A dead attempt's retry is struck off. If it comes all the same, it is published anew."""
        return gen <= self.model.tasks[id].gen

    @rule(index=picks)
    def beat(self, index):
        if found := self.pick(self.attempts, index):
            id, _, attempt, owner = found
            reply = self.run("beat", owner=owner, holds=[{"tag": tag_of(id), "attempt": attempt}])
            self.model.beat(id, attempt, owner)
            news = reply["news"][0] or {}
            assert reply["heard"] == (owner in self.model.connected)
            assert bool(news.keys() & {"lost", "missing"}) != self.model.is_live(id, attempt)
            if self.model.is_live(id, attempt):
                assert news.get("flag", {}).get("at") == self.model.cancelled_at(id)

    @rule(
        index=picks,
        state=st.sampled_from(["queued", "completed", "failed", "cancelled", "timed_out"]),
        settled=st.booleans(),
        resend=st.booleans(),
    )
    def finish(self, index, state, settled, resend):
        if found := self.pick(self.attempts, index):
            self.end(found, state, settled, resend)

    def end(self, found, state, settled, resend):
        id, _, attempt, owner = found
        live, how = self.model.is_live(id, attempt), {"settled": settled, "resend": resend}
        ending = {"state": state, "stops": state in ("cancelled", "timed_out"), "resend": resend}
        args = {"tag": tag_of(id), "attempt": attempt, "owner": owner, "ending": ending}
        verdict = self.run("finish", **args, settled=settled)["verdict"]
        assert (verdict == "done") == (self.model.tasks[id].attempt == attempt)
        if live:
            self.model.finish(id, state, owner, **how)

    @rule(name=st.sampled_from([*SCOPES, "block"]))
    def cancel(self, name):
        decided = self.run("cancel", tags=[tag_of(name)]).get("decided", [])
        assert {record["id"] for record in decided} == self.model.cancel(name)

    @rule(
        owner=owners,
        seconds=st.sampled_from([4, 0, 4, 7, 19]),
        outage=st.sampled_from([False, False, True]),
        state=st.sampled_from(["queued", "unknown", None]),
        resend=st.booleans(),
    )
    def reap(self, owner, seconds, outage, state, resend):
        """Time passes, and a reaper ends the dead attempts that it finds, or else dies itself."""
        for _ in range(seconds):
            self.model.now += 950
            if not outage:
                self.run("beat", owner=owner)
                self.model.pulse()
        self.model.now += 500  # The longest that a reaper puts off its next look at a record.
        records = self.run("reap", owner=owner, names=self.names, batch=50).get("records", [])
        assert {record["id"] for record in records} == self.model.reap(owner)
        for record in records:
            self.seen.add(("reap", record["state"]))
            if record["state"] == "running" and state:
                how = {"ending": {"state": state, "resend": resend}, "death": True}
                self.run("finish", tag=record["tag"], attempt=owner, owner=owner, **how)
                self.model.finish(record["id"], state, owner, death=True, resend=resend)

    @rule(owner=owners, connected=st.booleans())
    def set_connection(self, owner, connected):
        action = "subscribe" if connected else "unsubscribe"
        getattr(self.pubsub, action)(self.ledger.channel + owner)
        while self.pubsub.parse_response()[0] != action.encode():
            pass
        (self.model.connected.add if connected else self.model.connected.discard)(owner)

    @rule(index=picks, death=st.booleans())
    def park(self, index, death):
        if found := self.pick(self.messages, index, self.is_on_record):
            last = 3 if death else None
            self.run("park", MESSAGE, tag=tag_of(found[0]), gen=found[1], last_death=last)
            self.model.park(*found, death)

    @rule(index=picks)
    def doom(self, index):
        if found := self.pick(self.attempts, index):
            id, gen, attempt, _ = found
            ending = {"state": "unknown"}
            reply = self.run("doom", tag=tag_of(id), gen=gen, attempt=attempt, ending=ending)
            assert reply["verdict"] == self.model.doom(id, gen, attempt)

    @rule(unsure=st.booleans(), sent=st.booleans())
    def inherit(self, unsure, sent):
        """The first step fails, if it can, perhaps after it has sent the next."""
        if sent:
            self.send_the_next_step()
        if found := self.pick(self.attempts, 0, lambda id, *_: id == "first"):
            self.end(found, "failed", settled=False, resend=False)
        first, step = self.model.tasks["first"], self.model.tasks["next"]
        if first.final and first.state != "completed":
            reply = self.run(
                "inherit",
                source=f"first{first.gen}",
                ending={"state": first.state},
                steps=[self.fields("next", step.deadline)],
                unsure=unsure,
            )
            self.model.inherit(first.state, unsure)
            assert ("taken" in reply) == step.inherited

    @rule(owner=owners)
    def settled(self, owner):
        self.run("settled", owner=owner, records=[{"tag": tag_of(id)} for id in SCOPES])
        for id in self.model.tasks:
            self.model.settled(id, owner)

    @invariant()
    def redis_holds_what_the_model_says(self):
        found = json.loads(self.redis.eval(DUMP, 0))
        assert [key for key, (ttl, _) in found.items() if ttl < 0] == []
        found = {key.removeprefix("p:"): value for key, (_, value) in found.items()}
        derived, counts, due = defaultdict(set), Counter(), set()
        for id, task in self.model.tasks.items():
            tag = tag_of(id)
            record = json.loads(found[f"t:{tag}"])
            for name in (
                "state",
                "gen",
                "attempts",
                "deaths",
                "owner",
                "lease",
                "unsettled",
                "resend",
            ):
                assert (record.get(name) or None) == (getattr(task, name) or None), (id, name)
            indexes = ["all", f"name:task {id}", f"state:{task.state}"]
            indexes.append("label:team=a" if id == "alone" else f"in:{tag_of('block')}")
            keys = [f"i:{index}" for index in indexes]
            if not task.final and not task.unsent:
                keys += [f"m:{tag_of(name)}" for name in SCOPES[id] if name != id]
            for key in keys:
                derived[key].add(tag)
            counts[task.state] += "block" in SCOPES[id]
            waits = task.state == "queued" and not task.unsent and task.deadline != math.inf
            due |= {tag} if task.lease or waits else set()
            needed = task.unsettled or not (task.final or task.unsent)
            assert (f"k:{tag}" in found) == needed, id
        assert {key: set(tags) for key, tags in found.items() if key[:2] in ("i:", "m:")} == derived
        assert set(found.get("due", ())) == due
        pairs = found[f"c:{tag_of('block')}"]
        assert Counter(dict(zip(pairs[::2], map(int, pairs[1::2]), strict=True))) == counts
        users = [
            int(value[value.index("users") + 1]) for k, value in found.items() if k[:2] == "b:"
        ]
        assert sum(users) == sum(key[:2] == "k:" for key in found) and 0 not in users


#: Every key of the ledger's, with its time to live and its value.
DUMP = """
local reads = {string = {'GET'}, hash = {'HGETALL'}, set = {'SMEMBERS'}, zset = {'ZRANGE', 0, -1}}
local all = {}
for _, key in ipairs(redis.call('KEYS', 'p:*')) do
  local read = reads[redis.call('TYPE', key).ok]
  all[key] = {redis.call('PTTL', key), redis.call(read[1], key, unpack(read, 2))}
end
return cjson.encode(all)
"""


def test_the_scripts_agree_with_the_model_in_any_order(server):
    names, seen = {f"task {id}": "budgeted" for id in SCOPES}, set()
    with SetClock(host="127.0.0.1", port=server.port) as client, client.pubsub() as pubsub:
        ledger = Ledger(client, prefix="p:", lease=LEASE / 1000, retention=3600)
        run_state_machine_as_test(
            seed(3)(lambda: Transitions(ledger, pubsub, names, seen)),
            settings=settings(
                max_examples=80,
                stateful_step_count=50,
                deadline=None,
                database=None,
                suppress_health_check=list(HealthCheck),
            ),
        )
    # A run that never got far would prove nothing.
    assert seen >= {
        *(("publish", verdict) for verdict in ("send", "refuse", "drop")),
        *(("start", verdict) for verdict in ("run", "busy", "drop")),
        *(("finish", verdict) for verdict in ("done", "lost")),
        *(("reap", state) for state in ("running", "queued", "cancelled", "timed_out")),
        *(("doom", verdict) for verdict in ("doomed", "over")),
        ("inherit", None),
    }
