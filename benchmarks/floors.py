"""Stock Celery's tasks with only the ledger's three round trips added, and none of the library."""

import json
from functools import cached_property
from pathlib import Path

from celery import Task, uuid

from . import work

LUA = Path(__file__).parents[1] / "budgeted_tasks/_ledger/lua"
#: Each call is packed once around these, which a task's own id and tag then replace.
ID, TAG = "I" * 36, "T" * 12


class Pings(Task):
    """The cost of a round trip at each of a task's send, start and end."""

    @cached_property
    def _connection(self):
        return work.client.connection_pool.get_connection()

    def call(self, script, id):
        self._connection.send_packed_command([b"PING\r\n"], check_health=False)
        self._connection.read_response()

    def apply_async(self, *args, **options):
        self.call("publish", id := uuid())
        return super().apply_async(*args, task_id=id, **options)

    def before_start(self, id, *_):
        self.call("start", id)

    def after_return(self, state, value, id, *_):
        self.call("finish", id)


class Scripts(Pings):
    """The least that the ledger can cost: its scripts, with arguments that take no working out."""

    @cached_property
    def _calls(self):
        task = {"id": ID, "tag": TAG, "name": self.name, "scopes": f"c{TAG}", "chain": TAG}
        task.update(gen=1, kind="budgeted", queue="celery")
        attempt = {"tag": TAG, "attempt": TAG, "owner": "owner"}
        ending = {"ending": {"state": "completed"}, "settled": True, "unheard": True}
        return {
            "publish": (self._pack("publish", task=task, how="call"), b'"send"'),
            "start": (self._pack("start", **attempt, worker="bench", budget=600_000), b'"run"'),
            "finish": (self._pack("finish", **attempt, **ending), b'"done"'),
        }

    def _pack(self, script, **args):
        source = "\n".join(
            (LUA / f"{part}.lua").read_text() for part in ("records", "rules", script)
        )
        argv = ("budget:", "budget:0:", 10_000, 86_400_000, json.dumps(args))
        sha = work.client.script_load(source)
        return b"".join(self._connection.pack_command("EVALSHA", sha, 0, *argv))

    def call(self, script, id):
        (packed, verdict), id = self._calls[script], id.encode()
        command = packed.replace(ID.encode(), id).replace(TAG.encode(), id[-12:])
        self._connection.send_packed_command([command], check_health=False)
        reply = self._connection.read_response()
        assert verdict in reply, reply


FLOORS = {"pings": Pings, "scripts": Scripts}
