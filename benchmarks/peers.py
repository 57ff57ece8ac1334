"""dramatiq-abort and RQ, each with a task that can be stopped."""

import threading

import dramatiq
import dramatiq_abort
import rq
from dramatiq.brokers.redis import RedisBroker
from dramatiq_abort.backends import RedisBackend
from rq.command import send_stop_job_command

from . import work


class Dramatiq:
    def __init__(self, url):
        self.broker = RedisBroker(url=url)
        self.broker.add_middleware(dramatiq_abort.Abortable(backend=RedisBackend.from_url(url)))
        dramatiq.set_broker(self.broker)
        self.actor = dramatiq.actor(work.until_stopped, max_retries=0)

    def start(self, kind):
        id = self.actor.send(kind).message_id
        return lambda: dramatiq_abort.abort(id)

    def serve(self):
        self.broker.emit_after("process_boot")
        dramatiq.Worker(self.broker, worker_threads=2, worker_timeout=100).start()
        threading.Event().wait()


class RQ:
    """RQ kills the job's process, so its `on_stopped` callback stands for the cleanup."""

    def __init__(self, url):
        self.queue = rq.Queue(connection=work.client)

    def start(self, kind):
        job = self.queue.enqueue(work.until_stopped, kind, on_stopped=rq.Callback(on_stopped))
        return lambda: send_stop_job_command(work.client, job.id)

    def serve(self):
        rq.Worker([self.queue], connection=work.client).work(logging_level="ERROR")


def on_stopped(job, connection):
    work.note("cleanup")


def make_peer(side, url):
    work.connect(url)
    return {"dramatiq-abort": Dramatiq, "RQ": RQ}[side](url)


def serve(side, url, settings):
    peer = make_peer(side, url)
    print(work.READY, flush=True)
    peer.serve()
