"""Runs tasks in simulated time.

A task is a generator. It yields seconds to sleep, or a list of tasks to run side by side and await.
"""

import heapq
from itertools import count


class Scheduler:
    def __init__(self):
        self.now = 0.0
        self._due = []
        self._tie_breaks = count()
        self._parents = {}
        self._children_left = {}

    def start(self, task, delay=0.0):
        heapq.heappush(self._due, (self.now + delay, next(self._tie_breaks), task))

    def run(self):
        while self._due:
            self.now, _, task = heapq.heappop(self._due)
            awaited = next(task, None)
            if awaited is None:
                self._finish(task)
            elif isinstance(awaited, list):
                self._children_left[task] = len(awaited)
                for child in awaited:
                    self._parents[child] = task
                    self.start(child)
            else:
                self.start(task, awaited)

    def _finish(self, task):
        if parent := self._parents.pop(task, None):
            self._children_left[parent] -= 1
            if not self._children_left[parent]:
                self.start(parent)
