"""Has a stack's workers read its idle queue as a broadcast."""

from celery import signals
from kombu.common import Broadcast


@signals.celeryd_init.connect
def add_the_queue(conf, **_):
    conf.task_queues = [Broadcast(f"{conf.task_default_queue}-idle")]
