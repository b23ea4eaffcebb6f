"""Which requests only read, and what a status shows."""

import pytest

from specaudit.recorder import meaning
from specaudit.recorder.facts import Request


def request(effect, protocol=None, operation=None, fields=()):
    method, _, url = effect.partition(" ")
    known = {"protocol": protocol, "operation": operation, "fields": dict.fromkeys(fields, "x")}
    return Request(id="1", effect=effect, method=method, host=url.partition("/")[0], **known)


@pytest.mark.parametrize(
    "given",
    [
        ["GET shop.test/orders/*"],
        ["POST api.openai.com/v1/chat/completions"],
        ["POST api.openai.com/v1/responses"],
        ["POST api.anthropic.com/v1/messages"],
        ["POST 127.0.0.1/v1/messages", None, None, ["model"]],
        ["POST 127.0.0.1/api/chat", None, None, ["model"]],
        ["POST generativelanguage.googleapis.com/v1beta/models/*:streamGenerateContent"],
        ["POST bedrock-runtime.us-east-1.amazonaws.com/model/*/converse"],
        ["POST oauth2.googleapis.com/token"],
        ["POST shop.test/auth", None, None, ["grant_type"]],
        ["POST shop.test/api/login"],
        ["POST api.smith.langchain.com/runs/batch"],
        ["POST collector.test/v1/traces"],
        ["POST es.test/items/_search"],
        ["POST api.notion.com/v1/databases/*/query"],
        ["POST slack.com/api/conversations.history"],
        ["POST slack.com/api/auth.test"],
        ["POST firestore.googleapis.com/v1/documents:batchGet"],
        ["POST api.github.com/graphql", "graphql", "query viewer"],
        ["POST dynamodb.amazonaws.com/", "aws", "BatchGetItem"],
        ["POST mcp.test/mcp", "jsonrpc", "tools/list"],
        ["POST mcp.test/mcp", "jsonrpc", "notifications/initialized"],
    ],
    ids=str,
)
def test_a_read(given):
    assert meaning.kind_of(request(*given)) != "write"


@pytest.mark.parametrize(
    "given",
    [
        ["SMTP mail.test"],
        ["POST api.stripe.com/v1/charges"],
        ["POST api.stripe.com/v1/tokens"],
        ["POST chat.test/v1/messages", None, None, ["to", "text"]],
        ["POST slack.com/api/chat.postMessage"],
        ["POST shop.test/getaways"],
        ["POST shop.test/list"],
        ["POST shop.test/patients/*/history"],
        ["POST shop.test/messages/*/read"],
        ["POST shop.test/rpc/getOrCreateUser"],
        ["DELETE shop.test/search"],
        ["POST api.github.com/graphql", "graphql", "mutation addStar"],
        ["POST sqs.amazonaws.com/", "aws", "SendMessage"],
        ["POST mcp.test/mcp", "jsonrpc", "tools/call get_refund"],
        ["POST node.test/", "jsonrpc", "eth_sendRawTransaction"],
    ],
    ids=str,
)
def test_a_write(given):
    assert meaning.kind_of(request(*given)) == "write"


@pytest.mark.parametrize(
    ("outcome", "statuses"),
    [("ok", [200, 201, 303]), ("failed", [307, 400, 409, 429, 503]), ("unknown", [500, 502, 504])],
)
def test_what_a_status_shows(outcome, statuses):
    assert set(map(meaning.outcome_of, statuses)) == {outcome}
