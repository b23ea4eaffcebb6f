"""LangGraph's RetryPolicy. Faulty: a node charges with no key, and then fetches the receipt.

A failure of the read runs the charge again. Trigger: 503 on /receipts/.
"""

import sys

import httpx
from langgraph.graph import START, StateGraph
from langgraph.types import RetryPolicy


def main(variant, url):
    client = httpx.Client(base_url=url, timeout=3)

    def checkout(state):
        headers = {"Idempotency-Key": f"charge:{state['order']}"} if variant == "fixed" else {}
        charge = client.post(
            "/charge", json={"ref": state["order"]}, headers=headers
        ).raise_for_status()
        return client.get(f"/receipts/{charge.json()['id']}").raise_for_status().json()

    policy = RetryPolicy(initial_interval=0.01, jitter=False)
    graph = StateGraph(dict).add_node(checkout, retry_policy=policy).add_edge(START, "checkout")
    graph.compile().invoke({"order": "o-1"})


if __name__ == "__main__":
    main(*sys.argv[1:])
