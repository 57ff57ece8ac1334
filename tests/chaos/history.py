"""Every state that the ledger, the result backend and the broker went through, as Redis's
append-only file has it."""

import json
from collections import defaultdict, deque

RECORD, RESULT = b"budget:t:", b"celery-task-meta-"


def commands(folder):
    (path,) = folder.glob("redis-*/appendonlydir/*.incr.aof")
    with path.open("rb") as file:
        while line := file.readline():
            yield [file.read(int(file.readline()[1:]) + 2)[:-2] for _ in range(int(line[1:]))]


class History:
    def __init__(self, folder):
        #: By task id: each version of its record, each result stored, and each message. All have
        #: `at`, the latest time that Redis had written down by then.
        self.records, self.results, self.messages = (defaultdict(list) for _ in range(3))
        #: The keys of kept messages that were never deleted.
        self.kept = set()
        self._now, self._queues, self._ids, self._in_hand = 0, defaultdict(deque), {}, {}
        for name, *arguments in commands(folder):
            if replay := getattr(self, f"_{name.decode().lower()}", None):
                replay(*arguments)

    def _set(self, key, value, *_):
        if key == b"budget:pulse":
            self._now = json.loads(value)["at"] / 1000
        elif key.startswith(RECORD):
            record = json.loads(value)
            self._now = max(self._now, record.get("renewed", 0) / 1000)
            self._ids[key] = record["id"]
            self.records[record["id"]].append({**record, "at": self._now})
        elif key.startswith(RESULT):
            meta = json.loads(value)
            result = meta["result"]
            result = result.get("exc_type") if isinstance(result, dict) else result
            entry = {"status": meta["status"], "result": result, "at": self._now}
            self.results[meta["task_id"]].append(entry)
        elif key.startswith(b"budget:k:"):
            self.kept.add(key)

    def _del(self, *keys):
        for key in keys:
            self.kept.discard(key)
            if key in self._ids:  # Its send was taken back.
                del self.records[self._ids.pop(key)]

    def _lpush(self, key, value, *_, end=deque.appendleft):
        if key.startswith(b"test-"):
            raw = json.loads(value)
            message = {"fate": "queued", "tag": raw["properties"]["delivery_tag"].encode()}
            message.update(gen=raw["headers"].get("budget", {}).get("gen"), at=self._now)
            self.messages[raw["headers"]["id"]].append(message)
            end(self._queues[key], message)

    def _rpush(self, key, value, *_):
        self._lpush(key, value, end=deque.append)

    def _rpop(self, key):
        if key.startswith(b"test-"):
            message = self._queues[key].pop()
            message.update(fate="popped", at=self._now)
            self._in_hand[message["tag"]] = message

    def _hset(self, key, field, *_):
        if key == b"unacked" and field in self._in_hand:
            self._in_hand[field].update(fate="unacknowledged", at=self._now)
        elif key.startswith(b"budget:b:"):
            self.kept.add(key)

    def _hdel(self, key, field, *_):
        if key == b"unacked" and field in self._in_hand:
            self._in_hand[field].update(fate="acknowledged", at=self._now)
