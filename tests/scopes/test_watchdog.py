import threading
import time
from unittest import mock

from budgeted_tasks._scopes import clock, watchdog
from tests.harness import wait_until


def test_a_sleep_measured_on_a_fake_clock_does_not_hold_up_later_alarms():
    dog, rung, readers = watchdog._Watchdog(), threading.Event(), []

    def an_hour_behind():
        readers.append(threading.current_thread())
        return time.monotonic() - 3600

    with mock.patch.object(clock, "now", an_hour_behind):
        dog.add(time.monotonic(), watchdog.Alarm(lambda: None))
        wait_until(
            lambda: dog._changes.empty() and len(set(readers) - {threading.current_thread()})
        )
    dog.add(clock.now() + 0.01, watchdog.Alarm(rung.set))
    assert rung.wait(10)
