"""The mistakes that the orchestrator can be told to make."""

from enum import Enum


class Bug(Enum):
    NO_KEYS = "sends no idempotency keys"
    BRANCH_KEYS = "puts the branch's name in its keys"
    INNER_UNIT_KEYS = "scopes keys to the nearest unit, not the outermost one in doubt"
    KEYS_WITHOUT_UNIT = "uses one key for the same intent of different orders"
    FRESH_KEY_ON_RETRY = "draws a new key for every retry"
    RETRY_AFTER_TTL = "retries when the service has forgotten the key"

    LONE_NOTICE = "lets a branch send a notice that its rivals do not want"
    SPECULATIVE_IRREVERSIBLE = "makes an irreversible call before the merge"
    RESEND_IRREVERSIBLE = "repeats an irreversible call after a timeout"
    EARLY_FLUSH = "sends a deferred effect at once"
    FLUSH_LOSERS = "flushes the losers' queues too"
    DROP_QUEUE = "never flushes the winner's queue"

    SKIP_UNDO = "never undoes the losers' effects"
    GIVE_UP_UNDO = "tries each undo once"
    UNDO_SHARED = "undoes a loser's effect that the winner shares"
    UNDO_TOO_EARLY = "undoes an inner loser's effect while outer rivals may still ask for it"
    UNDO_IN_FLIGHT = "sends an unfenced undo while the effect may be in flight"
    UNDO_WITHOUT_KEY = "retries undos without a key"
    ONE_UNDO_KEY = "uses one key for all of a unit's undos"

    DIRTY_READS = "reads writes that are still in doubt"
    DIRTY_LISTINGS = "lists a folder that holds writes in doubt"
    STALE_CACHE = "serves the last value written, even after its rollback"
    OVERWRITE_IN_DOUBT = "writes over a rival's write that is still in doubt"
    STALE_COPY_BACK = "copies a winner's edit back without reading the file again"
    SKIP_ROLLBACK = "never rolls the losers back"
    PARTIAL_ROLLBACK = "restores only some of what a loser wrote"
    WORKSPACE_RESTORE = "rolls back by restoring the whole folder to the fork"
