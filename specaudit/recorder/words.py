"""What the name of a route or a tool suggests. The policy overrides each of these guesses."""

import re
from collections.abc import Collection
from functools import lru_cache


def _vocabulary(text: str) -> frozenset[str]:
    return frozenset(text.split())


# A tool that sends no request shows nothing else of what it does.
READING = _vocabulary(
    "get list search query describe lookup look find fetch read retrieve count validate preview "
    "estimate check calculate calculator compute add multiply subtract divide weather parse "
    "summarize summarise classify think load view show quote price status is has current"
)
_LOOKED_UP = _vocabulary("search lookup query weather price status info details history")
# A POST to one of these computes an answer.
ASKING = _vocabulary(
    "quote quotes price prices rates calculate compute check verify availability geocode "
    "translate classify score suggest autocomplete assess evaluate analyze analyse detect predict "
    "ask recommend summarize extract convert introspect login signin authenticate receive "
    "pull poll dequeue validate preview estimate simulate render wait"
)
# These make a credential or a cache fresh, and a second one does no harm.
_REFRESHING = _vocabulary("refresh presign presigned purge invalidate invalidation flush warm")
# One more line of these, for each attempt, is what they are for.
LOGGING = _vocabulary(
    "log logs logging metric metrics heartbeat heartbeats ping telemetry analytics track progress "
    "trace traces audit keepalive"
)
# A loop sends one of these on each pass.
BEATING = _vocabulary(
    "beat beats heartbeat heartbeats ping keepalive poll receive dequeue wait status progress "
    "typing"
)
# A local file or row with one of these tells how the work is going, and is not the work.
NARRATING = _vocabulary(
    "start started starting begin trying sending pending processing running step steps stage run "
    "runs call calls request requests response responses event events history journal transcript "
    "messages usage stats timings debug info level"
)
FAILING = _vocabulary("error errors exception failure failures failed")
# These tell a person that something failed. They repeat its values, and do not repeat its work.
ALERTING = FAILING | _vocabulary(
    "alert alerts alarm page pager pagerduty incident incidents escalate escalation escalations "
    "dead dlq review reviews reconcile reconciliation ops oncall manual pending unconfirmed "
    "unknown flag flags note notes support case cases retry retries queue outbox followup"
)
MESSAGING = _vocabulary(
    "notify notification notifications notice notices message messages mail email emails sms "
    "smtp slack chat webhook webhooks hooks ticket tickets event events"
)
_HOOKS = _vocabulary("webhook webhooks hook hooks callback callbacks events")
_OWN_ID = re.compile(r"(?i)(request|event|message|delivery|operation|client_?msg)_?id")
# These set a state, so that a second call changes nothing more.
_SURELY_SETTING = _vocabulary("close ack acknowledge enable disable deactivate upsert ensure star")
# So do these as a rule, though one may also send a mail or add to a count.
SETTING = _SURELY_SETTING | _vocabulary(
    "activate resolve set status state mark lock stop pause confirm approve complete commit assign "
    "update save subscribe scale resize follow touch members assignees reviewers watchers "
    "archive labels tags pin"
)
_SETTINGS = _vocabulary("settings preferences config configuration flags features")
# These do their work each time that they are asked.
DOING = _vocabulary(
    "send resend remind invite reply comment post publish print call run rerun retry trigger "
    "dispatch execute invoke start restart reboot deploy add create copy clone book order buy "
    "purchase vote index toggle flip rotate bump increase decrease spend"
)
# These add to what is there, and answer with the id of the whole.
ACCUMULATING = _vocabulary(
    "credit debit increment decrement delta topup deposit withdraw append adjust adjustments"
)
# A field with one of these says how to change a value, and not what it is to be.
ALTERING = ACCUMULATING | _vocabulary(
    "add inc incr dec decr increase decrease push pop prepend insert toggle op operation "
    "operations action actions comment comments note notes message"
)
_UNDOING = re.compile(
    r"cancel|refund|void|release|revoke|delete|remove|undo|reverse|rollback|restock|compensate"
    r"|destroy|teardown|discard|free|un(?!i|der|known|read|confirmed)\w{3,}"
)
# An undo that moves money does so each time that it is sent.
REPAYING = _vocabulary("refund refunds reverse reversal reversals")
PAYING = _vocabulary(
    "charge charges pay payment payments capture debit transfer transfers authorize authorise "
    "transaction transactions sale payout payouts"
)
# These take something that is scarce or is paid for, until it is given back.
HOLDING = _vocabulary(
    "reserve reservation reservations book booking bookings hold holds allocate allocation "
    "allocations provision seat seats room rooms hotel hotels flight flights car cars rental "
    "rentals slot slots instance instances machine machines volume volumes subscription "
    "subscriptions license licenses"
)
_ADDING = (DOING, MESSAGING, PAYING, REPAYING, ACCUMULATING)
BATCHING = _vocabulary("batch batches bulk many multi multiple")
ADDRESSING = _vocabulary("to recipient recipients channel email address user customer rcpt")
COUNTING = _vocabulary("attempt attempts retry retries try tries left")
# These fields say how far the work has come, or why it stopped.
PROGRESSING = FAILING | _vocabulary("state status stage phase reason")
# These fields date or number a write, and are no part of what it sets.
STAMPING = _vocabulary(
    "version revision rev etag sha generation seq sequence nonce signature token at time timestamp "
    "ts date updated modified expires expiry until"
)


@lru_cache(maxsize=4096)
def words(name: str) -> tuple[str, ...]:
    """The words of a tool or a field, or of a request's path and operation."""
    if request := re.match(r"[A-Z]+ [^/ ]+", name):
        name = name[request.end() :] or name.partition(" ")[0]
    found = re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name)
    return tuple(word.lower() for word in found if len(word) > 1 and word != "api")


def says(name: str, vocabulary: frozenset[str]) -> bool:
    return not vocabulary.isdisjoint(words(name))


def is_reading_route(name: str) -> bool:
    """Whether it only asks, logs or refreshes, as `/tax/calculate` and `/quote/flights` do."""
    is_asking = re.search(r"/(quote|search|lookup|estimate|price|availability)/\w+$", name)
    return verb(name) in ASKING | LOGGING | _REFRESHING or bool(
        is_asking and verb(name) not in DOING
    )


def sets_state(name: str) -> bool:
    """Whether its verb says that it sets a state, as that of `/issues/17/close` does."""
    if verb(name) == "put":  # PutItem does, and PutEvents and PutRecord do not
        return not says(name, MESSAGING | {"record", "records"})
    return verb(name) in SETTING


def surely_sets_state(name: str) -> bool:
    """The same, for the few verbs that can be believed with no second run to compare with."""
    is_plain = not any(says(name, each) for each in (PAYING, REPAYING, ACCUMULATING))
    return name.endswith(" PutItem") or (verb(name) in _SURELY_SETTING and is_plain)


def names_a_state(name: str) -> bool:
    """Whether its route ends in what it sets, as `/orders/17/status` and `/settings` do."""
    return verb(name) in _SETTINGS | {"state", "status", "profile", "me", "user", "metadata"}


def may_set_state(name: str) -> bool:
    """Whether it acts on one thing, as `/parcels/17/ship` does, with no word for adding."""
    is_action = re.search(r"/\*[/:][\w-]*[^\Ws]/?$", name) is not None  # a plural is a collection
    adds = any(says(name.rpartition("*")[2], each) for each in _ADDING)
    return (is_action or says(name, _SETTINGS)) and not adds


def is_reading_tool(name: str) -> bool:
    """Whether it starts or ends with a word for reading, as `get_order` and `web_search` do."""
    said = words(name)
    is_acting = any(verb(name) in each for each in (SETTING, *_ADDING))
    is_lookup = not is_acting and not _LOOKED_UP.isdisjoint(said[-1:])
    return (verb(name) in READING | LOGGING or is_lookup) and {"and", "or", "out"}.isdisjoint(said)


def verb(name: str) -> str:
    """A route's verb comes last. That of a tool, or of an RPC's operation, comes first."""
    parts = name.split(" ")
    said = words(name if len(parts) == 2 else parts[-1]) or ("",)
    return said[-1] if len(parts) == 2 else said[0]


def threads_by_key(name: str) -> bool:
    """Whether its key names an alert that later requests update, as PagerDuty's does."""
    return re.search(r"pagerduty|/(v2/enqueue|alerts?|incidents?)\b", name) is not None


def is_undoing(name: str) -> bool:
    return _UNDOING.fullmatch(verb(name)) is not None


def own_ids(name: str, fields: Collection[str]) -> list[str]:
    """The fields of a call that are the sender's name for its message, as `event_id` is."""
    is_event = "type" in fields and says(name, _HOOKS)  # whose envelope says just `id`
    return [field for field in fields if _OWN_ID.fullmatch(field) or (is_event and field == "id")]
