"""Has each attempt of an example's task note its process."""

from celery import signals

from tests.harness import note


@signals.task_prerun.connect
def note_process(task, task_id, **_):
    if task.name.startswith("examples.") and task.app.conf.get("test_folder"):
        note("started", task_id, worker=task.request.hostname)
