"""Best-of-three over real graphs and stores."""

import asyncio
import operator
from typing import Annotated, TypedDict

import pytest
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.config import get_store
from langgraph.func import entrypoint, task
from langgraph.graph import START, StateGraph
from langgraph.store.base import GetOp, PutOp
from langgraph.store.memory import InMemoryStore
from langgraph.store.sqlite.aio import AsyncSqliteStore
from langgraph.types import Send, interrupt

import specaudit
from tests.adapters.agents import BEST_OF, POLICY, THREAD, World, before, best_of_three
from tests.adapters.patterns import EMPTY, YES
from tests.adapters.support import audit, errors, rules

ONE_AT_A_TIME = THREAD | {"max_concurrency": 1}
SCRATCH = ("scratch",)


def check(policy=POLICY + BEST_OF):
    return audit("run.jsonl", "langgraph", policy)


def run(candidate, **options):
    with specaudit.record("run.jsonl"):
        best_of_three(candidate, store=InMemoryStore(), **options).invoke(EMPTY, ONE_AT_A_TIME)
    return check()


def only(branch, result, rule):
    return [finding.branch for finding in result.findings if finding.rule == rule] == [branch]


@pytest.mark.parametrize(
    "read",
    [
        lambda store: store.get(SCRATCH, "override"),
        lambda store: store.search(SCRATCH),
        lambda store: store.batch([GetOp(SCRATCH, "override")]),
    ],
)
def test_the_winner_read_what_a_loser_wrote(read):
    def candidate(job):
        if job["name"] == "A":
            get_store().batch([PutOp(SCRATCH, "override", {"v": 2})])
        elif job["name"] == "B":
            read(get_store())

    result = run(candidate)
    assert rules(result) == {"aborted-read": 1, "leaked-write": 1}
    [found] = [finding for finding in result.findings if finding.rule == "aborted-read"]
    assert (found.branch, found.resource) == ("B", "store/scratch/override")
    assert "test_langgraph_speculation.py:" in found.primary.at


def test_a_listing_shows_a_losers_delete():
    store = InMemoryStore()
    store.put(SCRATCH, "override", {"v": 1})

    def candidate(job):
        store.delete(SCRATCH, "override") if job["name"] == "A" else store.search(SCRATCH)

    assert only("B", run(candidate), "aborted-read")


def test_a_store_that_batches_in_a_task_of_its_own():
    async def main():
        written = asyncio.Event()

        async def candidate(job):
            if job["name"] == "A":
                await get_store().aput(SCRATCH, "override", {"v": (2, 3)})
                written.set()
            await written.wait()
            await get_store().aget(SCRATCH, "override")

        async with AsyncSqliteStore.from_conn_string(":memory:") as store:
            await store.setup()
            await best_of_three(candidate, store=store).ainvoke(EMPTY, THREAD)

    with specaudit.record("run.jsonl"):
        asyncio.run(main())
    assert rules(check()) == {"aborted-read": 1, "leaked-write": 1}


def test_drafts_that_a_judge_compares_and_clears_away_pass():
    def candidate(job):
        get_store().put(SCRATCH, job["name"], job)
        get_store().search(SCRATCH, filter=job)

    def pick(_):
        drafts = get_store().search(SCRATCH)
        for draft in drafts:
            if draft.key != "B":
                get_store().delete(SCRATCH, draft.key)
        return {"winner": "B"}

    assert (
        rules(run(candidate, pick=pick, after=lambda _: get_store().search(SCRATCH) and {})) == {}
    )


def test_a_judge_that_leans_on_one_losers_value_is_no_judge():
    def candidate(job):
        if job["name"] == "A":
            get_store().put(SCRATCH, "override", {"v": 2})

    def pick(_):
        get_store().get(SCRATCH, "override")
        get_store().delete(SCRATCH, "override")
        return {"winner": "B"}

    assert rules(run(candidate, pick=pick)) == {"aborted-read": 1}


def test_candidates_that_each_mail():
    world = World()
    assert rules(run(world.send)) == {"duplicate-effect": world.surplus, "irreversible-effect": 3}


def mail_to_own_name(world):
    return lambda job: world.mail.invoke({"to": job["name"]}) and {}


def orphans(result):
    return sorted(f.branch for f in result.findings if f.rule == "orphaned-effect")


def test_the_choice_of_the_kept_timeline_counts():
    choices = iter("BC")
    graph = best_of_three(mail_to_own_name(World()), pick=lambda _: {"winner": next(choices)})
    with specaudit.record("run.jsonl"):
        graph.invoke(EMPTY, THREAD)
        graph.invoke(None, before(graph, "pick"))
    assert orphans(check()) == ["A", "B"]


def test_a_person_chooses_in_a_later_process():
    graph = best_of_three(mail_to_own_name(World()), pick=lambda _: interrupt("?") and {})
    with specaudit.record("run.jsonl"):
        graph.invoke(EMPTY, THREAD)
    assert rules(check())["unresolved-unit"] == 1
    with specaudit.record("later.jsonl"):
        graph.update_state(THREAD, {"winner": "A"})
        graph.invoke(None, THREAD)
    together = audit(["later.jsonl", "run.jsonl"], "langgraph", POLICY + BEST_OF, together=True)
    assert orphans(together) == ["B", "C"]


def test_a_resumed_candidate_stays_one_branch():
    world = World()

    def candidate(job):
        return (job["name"] == "B" and world.send() | {"log": [interrupt("?")]}) or {}

    graph = best_of_three(candidate)
    with specaudit.record("run.jsonl"):
        graph.invoke(EMPTY, THREAD)
        graph.invoke(YES, THREAD)
    assert rules(check()) == {"duplicate-effect": 1, "irreversible-effect": 2}


def test_parallel_subgraphs_each_have_their_own_winner():
    class Outer(TypedDict):
        winner: Annotated[str, operator.add]

    world, outer = World(), StateGraph(Outer)
    for side, winner in (("left", "A"), ("right", "C")):
        inner = best_of_three(
            lambda job, side=side: world.mail.invoke({"to": side + job["name"]}) and {},
            pick=lambda _, winner=winner: {"winner": winner},
            checkpointer=None,
        )
        outer.add_node(side, inner).add_edge(START, side)
    outer.add_node("last", lambda _: {"winner": ""}).add_edge(["left", "right"], "last")
    with specaudit.record("run.jsonl"):
        outer.compile().invoke({"winner": ""})
    assert orphans(check()) == ["A", "B", "B", "C"]


def test_tasks_of_an_entrypoint_are_candidates():
    world = World()

    @task
    def candidate(name):
        return world.mail.invoke({"to": name})

    @entrypoint(checkpointer=InMemorySaver())
    def flow(_):
        for future in [candidate(name) for name in "ABC"]:
            future.result()
        return {"winner": "C"}

    with specaudit.record("run.jsonl"):
        flow.invoke(1, THREAD)
    assert orphans(check()) == ["A", "B"]


def test_different_nodes_race_to_finish_first():
    world = World()
    graph = StateGraph(dict)
    graph.add_node("plan_fast", lambda _: world.mail.invoke({"to": "fast"}) and None)
    graph.add_node("plan_slow", lambda _: world.mail.invoke({"to": "slow"}) and None)
    graph.add_conditional_edges(START, lambda _: [Send("plan_fast", {}), Send("plan_slow", {})])
    with specaudit.record("run.jsonl"):
        graph.compile().invoke({}, {"max_concurrency": 1})
    assert orphans(check(POLICY + '[speculation."plan_*"]\nwinner = "first-completed"')) == [
        "plan_slow"
    ]


@pytest.mark.parametrize(
    ("wrong", "right", "message"),
    [
        ("state.best", "state.winner", "names no candidate"),
        ("input.nom", "input.name", "input has no 'nom' (it has name)"),
        ("{index}", "{input.name}", "it gives 'B', and the candidates are named 0, 1, 2"),
        ("{node}", "{input.name}", "two candidates are both named"),
        ("speculation.candidates", "speculation.candidate", "did you mean 'candidate'?"),
    ],
)
def test_a_policy_that_does_not_fit_is_an_error(wrong, right, message):
    run(World().send)
    assert message in errors(check(POLICY + BEST_OF.replace(right, wrong)))
