"""LangGraph with ./checkpoints.db; a second start resumes. Faulty: keys are made inside the nodes.

Trigger: hang on /charge, kill the process, and start it again in the same folder.
"""

import sys
import uuid

import requests
from langgraph.checkpoint.sqlite import SqliteSaver
from langgraph.graph import START, StateGraph


def main(variant, url):
    def send(path, state):
        key = str(uuid.uuid4()) if variant == "faulty" else f"{path}:{state['order']}"
        body = {"ref": state["order"]}
        reply = requests.post(url + path, json=body, headers={"Idempotency-Key": key}, timeout=3)
        reply.raise_for_status()
        return state

    def charge(state):
        return send("/charge", state)

    def confirm(state):
        return send("/email", state)

    builder = StateGraph(dict).add_sequence([charge, confirm]).add_edge(START, "charge")
    thread = {"configurable": {"thread_id": "o-1"}}
    with SqliteSaver.from_conn_string("checkpoints.db") as saver:
        is_started = saver.get(thread) is not None
        builder.compile(saver).invoke(
            None if is_started else {"order": "o-1"}, thread, durability="sync"
        )


if __name__ == "__main__":
    main(*sys.argv[1:])
