"""Random graphs in which every call looks the same. Only the service knows which were meant."""

import itertools
from random import Random

import pytest
from langchain_core.tools import tool
from langgraph.func import task

import specaudit
from tests.adapters.agents import POLICY, RETRY, THREAD, approval, chain
from tests.adapters.patterns import YES
from tests.adapters.support import Service, audit, duplicates

PATIENT = RETRY._replace(max_attempts=50, backoff_factor=1)


class App(Service):
    """A chain of nodes. Each sends, asks, fails once, or runs a subgraph or a task, in turn."""

    def __init__(self, random):
        super().__init__()
        self.random = random
        self.sites = itertools.count()

    def graph(self, depth=0, **options):
        nodes = [self.node(depth) for _ in range(self.random.randint(1, 3))]
        return chain(*nodes, retry=PATIENT, **options)

    def node(self, depth):
        # Not both: after a retry, LangGraph resumes a node's subgraphs from the wrong checkpoints.
        either = self.subgraph if depth < 2 and self.random.random() < 0.5 else self.fail_once
        kinds = [self.send, self.send, self.task, lambda _: approval, either]
        steps = [self.random.choice(kinds)(depth + 1) for _ in range(self.random.randint(1, 3))]
        return lambda state: [step(state) for step in steps] and {}

    def send(self, _):
        site = next(self.sites)

        def send(state):
            mail = tool("mail", description="Send.")(
                lambda to: self.receive("mail", state["winner"], site)
            )
            mail.invoke({"to": "a"})

        return send

    def fail_once(self, _):
        faults = [RuntimeError()]

        def fail(_):
            if faults:
                raise faults.pop()

        return fail

    def subgraph(self, depth):
        return self.graph(depth, saver=False).invoke

    def task(self, depth):
        work = task(self.send(depth))
        return lambda state: work(state).result()


def finish(graph, given, config):
    graph.invoke(given, config)
    while graph.get_state(THREAD).interrupts:
        graph.invoke(YES, THREAD)


@pytest.mark.parametrize("seed", range(25))
def test_the_findings_number_the_surplus_calls(seed):
    app = App(Random(seed))
    graph = app.graph()
    with specaudit.record("run.jsonl"):
        chain(app.send(0)).invoke({"winner": "elsewhere"}, {"configurable": {"thread_id": "other"}})
        for turn in "12":
            finish(graph, {"winner": turn}, THREAD)
        if seed % 2:
            earlier = app.random.choice([s for s in graph.get_state_history(THREAD) if s.next])
            finish(graph, None, earlier.config)
    assert len(duplicates(audit("run.jsonl", "langgraph", POLICY))) == app.surplus
