"""The app of a worker that a `Stack` starts: `celery -A tests.harness.app`."""

import json
import os

from celery import Celery

import budgeted_tasks as bt


def make_app(config):
    app = Celery("tests")
    if config.get("test_install", True):
        bt.install(app, all_tasks=config.get("test_all_tasks", False))
    app.conf.update(config)
    return app


if "TEST_APP_CONFIG" in os.environ:
    app = make_app(json.loads(os.environ["TEST_APP_CONFIG"]))
