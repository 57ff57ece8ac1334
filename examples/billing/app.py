import os

from celery import Celery

import budgeted_tasks as bt

REDIS_URL = os.environ.get("REDIS_URL", "redis://localhost:6379/0")

app = Celery("billing", broker=REDIS_URL, backend=REDIS_URL, include=[f"{__package__}.tasks"])
app.conf.task_default_queue = "billing"
bt.install(app)
