"""Pydantic AI with the service's scripted model. Faulty: the key is the tool call's id.

After ModelRetry the model calls again with a new id, in other words. Trigger: drop on /refunds.
"""

import sys

import httpx
from pydantic_ai import Agent, ModelRetry, RunContext
from pydantic_ai.models.openai import OpenAIChatModel
from pydantic_ai.providers.openai import OpenAIProvider


def main(variant, url):
    provider = OpenAIProvider(base_url=f"{url}/v1", api_key="dummy")
    agent = Agent(OpenAIChatModel("fake", provider=provider), retries=3)

    @agent.tool
    def refund(context: RunContext, order: str, reason: str) -> str:
        """Refund an order."""
        headers = {
            "Idempotency-Key": context.tool_call_id if variant == "faulty" else f"refund:{order}"
        }
        try:
            body = {"ref": order, "reason": reason}
            httpx.post(f"{url}/refunds", json=body, headers=headers, timeout=3).raise_for_status()
        except httpx.HTTPError as error:
            raise ModelRetry("That failed; try again.") from error
        return "refunded"

    agent.run_sync("Refund order o-1.")


if __name__ == "__main__":
    main(*sys.argv[1:])
