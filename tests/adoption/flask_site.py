"""A Flask project that takes every setting from the environment, and budgets all its tasks."""

import json
import os

import flask
from celery import Celery, Task, shared_task

import budgeted_tasks as bt
from tests.harness import hold, note

site = flask.Flask("flask_site")
site.config.from_prefixed_env(loads=str)


class FlaskTask(Task):
    def __call__(self, *args, **kwargs):
        with site.app_context():
            return self.run(*args, **kwargs)


app = Celery(site.name, task_cls=FlaskTask)
bt.install(app, all_tasks=site.config["BUDGET_ALL_TASKS"])
app.conf.update(json.loads(os.environ["TEST_APP_CONFIG"]), **site.config["CELERY"])
app.conf.beat_schedule = {
    "often": {
        "task": "site.tick",
        "schedule": 0.3,
        "options": {"budget": "50s", "labels": {"from": "beat"}},
    }
}


def work():
    note("started", site=flask.has_app_context() and flask.current_app.name)
    hold()


class Own(Task):
    def after_return(self, status, *_):
        note("after_return", status=status)


class ClassBased(app.Task):
    name = "site.class_based"

    def run(self):
        work()


app.task(work, name="site.decorated")
app.task(work, name="site.based", base=bt.BudgetedTask)
app.task(work, name="site.own", base=Own)
shared_task(work, name="site.shared")
app.register_task(ClassBased)


@app.task(name="site.limited", budget=site.config["LIMIT"])
def limited():
    settings = app.budgeted_tasks.settings
    return {"remaining": bt.remaining(), **vars(settings)}


@app.task(name="site.tick", bind=True)
def tick(self):
    note("tick", "beat", task=self.request.id, remaining=bt.remaining())
