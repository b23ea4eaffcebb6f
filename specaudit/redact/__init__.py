"""What may be kept of a user's values, and what may be shown.

- To write a value to a record, use `redacted`. A secret becomes a keyed digest, and the key is not
  in the record.
- To write a journal's args, use `digest_args`, or `as_given` where the user chose what to log.
- To compare values in memory, use `comparable`.
- To show a text or a result, use `mask` or `masked`. Secrets and digests become `[secret]`.

A `digest` has no key, so whoever sees one can guess a short value from it. It is never shown.
"""

from specaudit.redact.digests import (
    DIGEST,
    KEY_VARIABLE,
    as_text,
    digest,
    digest_key,
    encodable,
    key_id,
    keyed_digest,
)
from specaudit.redact.secrets import is_secret, map_texts, mask, masked, safe_prefix
from specaudit.redact.values import (
    as_given,
    comparable,
    digest_args,
    fields_of,
    leaves,
    redacted,
    shown,
)

__all__ = [
    "DIGEST",
    "KEY_VARIABLE",
    "as_given",
    "as_text",
    "comparable",
    "digest",
    "digest_args",
    "digest_key",
    "encodable",
    "fields_of",
    "is_secret",
    "key_id",
    "keyed_digest",
    "leaves",
    "map_texts",
    "mask",
    "masked",
    "redacted",
    "safe_prefix",
    "shown",
]
