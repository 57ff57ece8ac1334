import os
from importlib import import_module


def set_up(env):
    os.environ.update(env)
    import_module("tests.adoption.shop.celery")
    import_module("django").setup()


def call(view, *args, **kwargs):
    return getattr(import_module("tests.adoption.shop.views"), view)(*args, **kwargs)
