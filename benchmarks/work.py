"""The body that every library is asked to stop, and the notes by which it tells the sender when.

Times are `time.monotonic()`, which the processes of one machine share.
"""

import json
import os
import time

import redis

READY = "The worker is ready"
#: A library that cannot wake a sleep is given one in slices of this many seconds.
SLICE = 0.01
#: No body outlives a broken run by more seconds than this.
LONGEST = 60

client = None


def connect(url):
    global client
    client = redis.Redis.from_url(url, socket_timeout=2 * LONGEST)


def note(event):
    client.rpush(f"note:{event}", json.dumps({"at": time.monotonic(), "pid": os.getpid()}))


def noted(event):
    found = client.blpop([f"note:{event}"], LONGEST)
    assert found, f"No task noted {event!r} within {LONGEST} s"
    return json.loads(found[1])


def until_stopped(kind, stopped=lambda: False, waking_sleep=None):
    """Be "waiting", or "computing" in pure Python with a check about every 0.1 ms."""
    end = time.monotonic() + LONGEST
    try:
        note("started")
        while not stopped() and time.monotonic() < end:
            if kind == "computing":
                sum(number * number for number in range(2000))
            elif waking_sleep:
                waking_sleep(LONGEST)
            else:
                time.sleep(SLICE)
    finally:
        note("cleanup")
