"""What `install` adds to an app: its settings, its ledger, and each process's presence there."""

import os
import threading
from functools import cached_property
from typing import Any
from weakref import WeakSet

from celery import Celery, current_app
from celery.exceptions import ImproperlyConfigured

from .._ledger.ledger import Ledger
from .._ledger.presence import Presence
from .settings import NO_REDIS, Server, Settings, find_server

NOT_INSTALLED = (
    "budgeted_tasks is not installed in this Celery app. Call budgeted_tasks.install(app) right "
    "after creating the app"
)

#: The attribute of the app that holds its binding.
ATTRIBUTE = "budgeted_tasks"

_making = threading.Lock()
_bindings: "WeakSet[Binding]" = WeakSet()


class Binding:
    """Everything here is made at first use, when the app's configuration is complete."""

    def __init__(self, app: Celery) -> None:
        self.app = app
        self.all_tasks = self.in_worker = False
        self._presence: Presence | None = None
        _bindings.add(self)

    @cached_property
    def settings(self) -> Settings:
        return Settings.of(self.app)

    @cached_property
    def server(self) -> Server | None:
        return find_server(self.app)

    @cached_property
    def ledger(self) -> Ledger:
        if self.server is None:
            raise ImproperlyConfigured(NO_REDIS)
        settings = self.settings
        return Ledger(
            self.server.client,
            prefix=self.server.prefix,
            lease=settings.lease,
            retention=settings.retention,
        )

    @property
    def presence(self) -> Presence:
        if self._presence is None or self._presence.pid != os.getpid():
            with _making:
                if self._presence is None or self._presence.pid != os.getpid():
                    self._presence = Presence(self.ledger)
        return self._presence

    def close(self) -> None:
        presence, self._presence = self._presence, None
        if presence is not None and presence.pid == os.getpid():
            presence.close()


def installed(app: Any) -> Binding | None:
    binding: Binding | None = getattr(app, ATTRIBUTE, None)
    return binding


def binding_of(app: Celery | None) -> Binding:
    """With no app given: the current one's, else the only one there is. Celery's current app is
    set for one thread alone, so a web server's other threads have none."""
    binding = installed(current_app if app is None else app)
    if binding is None and app is None and len(_bindings) == 1:
        binding = next(iter(_bindings))
    if binding is None:
        several = "Several apps have budgeted_tasks installed, and none is current. Pass app="
        raise ImproperlyConfigured(several if app is None and _bindings else NOT_INSTALLED)
    return binding


def _unlock() -> None:
    global _making
    _making = threading.Lock()


os.register_at_fork(after_in_child=_unlock)
