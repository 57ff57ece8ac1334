"""Kills real workers at random points of a job."""

import contextlib
import os
import random
import signal
import time

import budgeted_tasks as bt
from tests.harness import wait_until


class Killer:
    """Of two workers, kills the pool child that runs the job; each fifth time, the whole worker."""

    def __init__(self, new_stack, tasks):
        self.stack, self.kills = new_stack(tasks, "tests.examples.noting", budget_lease=1), 0
        # Spare children, since Celery can take 5 s to replace one.
        workers = [self.stack.worker(concurrency=5, wait=False).container for _ in range(2)]
        self.workers = {process.name: process for process in workers}

    def harass(self, result, items, kills):
        """Kill until `kills` have been made in all, or the job has ended. Returns its status."""
        marks = sorted(random.sample(range(1, items * 4 // 5), kills - self.kills))
        confirmed = attempts = 0
        for mark in marks:
            status = self._past(result, max(mark, confirmed + 1), attempts)
            if status.final:
                break
            time.sleep(random.uniform(0, 0.005))
            self._kill(self.stack.notes(result, "started")[-1])
            killed = bt.status(result.id)
            self.kills += not killed.final
            confirmed, attempts = killed.confirmed, status.attempts
        return self.stack.reaches(result, timeout=90)

    def _past(self, result, confirmed, attempts):
        def reached():
            status = bt.status(result.id)
            running = status.state == "running" and status.attempts > attempts
            return (status.final or (running and status.confirmed >= confirmed)) and status

        return wait_until(reached, 60, f"{confirmed} confirmed items")

    def _kill(self, attempt):
        if self.kills % 5 == 1:
            process = self.workers[attempt["worker"].partition("@")[0]]
            process.kill()
            process.start()
        else:
            with contextlib.suppress(ProcessLookupError):
                os.kill(attempt["pid"], signal.SIGKILL)
