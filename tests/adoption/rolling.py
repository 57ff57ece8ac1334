"""One project at two releases. The old one does not use the library."""

import json
import os
import time
from pathlib import Path

from celery import Celery

app = Celery("rolling")
app.conf.update(json.loads(os.environ["TEST_APP_CONFIG"]))
if UPGRADED := "TEST_UPGRADED" in os.environ:
    import budgeted_tasks as bt

    bt.install(app, all_tasks=True)


@app.task(name="rolling.step", bind=True)
def step(self, earlier=(), *, hold=False, retries=0, then=None):
    """Returns what each step so far knew of the library and of its time."""
    path = Path(app.conf.test_folder) / self.request.id
    path.touch()
    while hold and not path.with_suffix(".open").exists():
        (bt.sleep if UPGRADED else time.sleep)(0.01)
    # Celery stores RETRY after it has sent the retry, even over the retry's own result.
    while self.request.retries and self.AsyncResult(self.request.id).state != "RETRY":
        time.sleep(0.01)
    if self.request.retries < retries:
        raise self.retry(countdown=0, queue=then)
    return [*earlier, min(bt.remaining(), 9999) if UPGRADED else "old"]
