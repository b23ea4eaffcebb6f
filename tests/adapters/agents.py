"""Real LangGraph parts around a scripted model and a counting service."""

import operator
import uuid
from itertools import takewhile
from typing import Annotated, Any, TypedDict

from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage, HumanMessage
from langchain_core.outputs import ChatGeneration, ChatResult
from langchain_core.tools import tool
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import ToolNode, tools_condition
from langgraph.types import RetryPolicy, Send, interrupt

from tests.adapters.support import Service

POLICY = """
[effects.mail]
class = "irreversible"
failed_on = [429]
[effects.charge]
class = "irreversible"
identity = ["order"]
[effects.ask]
class = "pure"
[effects."search*"]
class = "pure"
"""
BEST_OF = '[speculation.candidate]\nbranch = "{input.name}"\nwinner = "{state.winner}"\n'
THREAD = {"configurable": {"thread_id": "t1"}, "recursion_limit": 1000}
GO = {"messages": [("user", "go")]}
MAIL = ("mail", {"to": "a@example.test"})
CHARGE = ("charge", {"order": "o1", "cents": 500})
ASK = ("ask", {"question": "sure?"})
RETRY = RetryPolicy(initial_interval=0.001, jitter=False, retry_on=Exception)


class World(Service):
    """A service, and tools that call it."""

    def __init__(self):
        super().__init__()

        @tool
        def mail(to: str, subject: str = "hello") -> str:
            """Send a mail."""
            return self.receive("mail", to)

        @tool
        def charge(order: str, cents: int) -> str:
            """Charge an order."""
            return self.receive("charge", order)

        @tool
        def ask(question: str) -> str:
            """Ask a person."""
            return interrupt(question)

        @tool
        def search(query: str) -> str:
            """Look something up."""
            return "found"

        self.mail, self.charge = mail, charge
        self.tools = [mail, charge, ask, search]

    def send(self, _=None):
        """A node that sends the mail."""
        self.mail.invoke(MAIL[1])
        return {}


class Model(BaseChatModel):
    """Asks for the calls of the next turn since the user last spoke, as its messages show it."""

    turns: list[Any]
    reuses_ids: bool = False

    @property
    def _llm_type(self):
        return "scripted"

    def bind_tools(self, tools, **_):
        return self

    def _generate(self, messages, *_, **__):
        since = takewhile(lambda message: not isinstance(message, HumanMessage), reversed(messages))
        turn = sum(isinstance(message, AIMessage) for message in since)
        calls = [
            {"name": name, "args": args, "id": f"c{i}" if self.reuses_ids else uuid.uuid4().hex}
            for i, (name, args) in enumerate(self.turns[turn] if turn < len(self.turns) else [])
        ]
        reply = AIMessage("" if calls else "done", tool_calls=calls)
        return ChatResult(generations=[ChatGeneration(message=reply)])


def agent(world, *turns, saver=None, retry=None, catch=False, reuses_ids=False):
    """The classic loop of a model and one ToolNode."""
    model = Model(turns=list(turns), reuses_ids=reuses_ids)
    graph = StateGraph(MessagesState)
    graph.add_node("model", lambda state: {"messages": [model.invoke(state["messages"])]})
    graph.add_node("tools", ToolNode(world.tools, handle_tool_errors=catch), retry_policy=retry)
    graph.add_edge(START, "model").add_edge("tools", "model")
    graph.add_conditional_edges("model", tools_condition)
    return graph.compile(checkpointer=saver or InMemorySaver())


class State(TypedDict, total=False):
    log: Annotated[list, operator.add]
    winner: str


def chain(*nodes, saver=None, retry=None, store=None):
    """Nodes in a row, named n0, n1 and so on. `saver=False` means none."""
    graph, last = StateGraph(State), START
    for number, node in enumerate(nodes):
        graph.add_node(f"n{number}", node, retry_policy=retry).add_edge(last, f"n{number}")
        last = f"n{number}"
    return graph.compile(
        checkpointer=InMemorySaver() if saver is None else saver or None, store=store
    )


def best_of_three(candidate, pick=lambda _: {"winner": "B"}, after=lambda _: {}, **options):
    graph = StateGraph(State)
    graph.add_node("candidate", candidate).add_node("pick", pick).add_node("after", after)
    graph.add_conditional_edges(START, lambda _: [Send("candidate", {"name": n}) for n in "ABC"])
    graph.add_edge("candidate", "pick").add_edge("pick", "after")
    return graph.compile(**{"checkpointer": InMemorySaver()} | options)


def approval(_=None):
    interrupt("sure?")
    return {}


def before(graph, node):
    """The thread's first checkpoint whose next step runs this node."""
    return [state.config for state in graph.get_state_history(THREAD) if node in state.next][-1]
