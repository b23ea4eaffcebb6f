"""Taps smtplib at `DATA`, which is when a mail is sent. The login is never seen."""

import re
from email import message_from_bytes
from functools import partial
from time import sleep
from types import ModuleType
from typing import Any

from specaudit.recorder import seam
from specaudit.recorder.exchange import LiveExchange, in_memory, seconds
from specaudit.recorder.facts import Request
from specaudit.recorder.log import log
from specaudit.recorder.messages import set_content
from specaudit.recorder.patches import Patches
from specaudit.redact import encodable

# Kept on a connection, from one of its methods to the next.
_SERVER = "_specaudit_server"
_RECIPIENTS = "_specaudit_recipients"
_ACCEPTED = 250
_QUEUE_ID = re.compile(rb"(?:queued as |id=|^Ok )([\w.-]{6,})")


def tap(patches: Patches, smtplib: ModuleType) -> None:
    """Tap `SMTP`, and with it `SMTP_SSL` and `LMTP`."""

    def connect(
        original: Any, smtp: Any, /, host: Any = "localhost", port: Any = 0, *args: Any, **kw: Any
    ) -> Any:
        name, _, suffix = host.rpartition(":") if host.count(":") == 1 else (host, "", "")
        number = str(port or suffix or smtp.default_port)
        vars(smtp)[_SERVER] = name, int(number) if number.isdecimal() else None
        return original(smtp, host, port, *args, **kw)

    def mail(original: Any, smtp: Any, *args: Any, **kwargs: Any) -> Any:
        vars(smtp)[_RECIPIENTS] = []
        return original(smtp, *args, **kwargs)

    def recipient(original: Any, smtp: Any, /, recip: Any, *args: Any, **kwargs: Any) -> Any:
        vars(smtp).setdefault(_RECIPIENTS, []).append(str(recip))
        return original(smtp, recip, *args, **kwargs)

    patches.around(smtplib.SMTP, "connect", connect)
    patches.around(smtplib.SMTP, "mail", mail)
    patches.around(smtplib.SMTP, "rcpt", recipient)
    patches.around(smtplib.SMTP, "data", partial(_data, smtplib))


def _describe(smtp: Any, content: Any) -> tuple[Request, set[str]]:
    host, port = vars(smtp).get(_SERVER) or (smtp._host, None)
    host = encodable(host.lower())
    fact = Request(id=log.new_id(), effect=f"SMTP {host}", method="SMTP", host=host, port=port)
    fact.timeout = seconds(smtp.timeout)
    # The date, the Message-ID and the parts' boundaries are made afresh for a second sending.
    message = message_from_bytes(in_memory(content) or b"")
    parts = (part.get_payload(decode=True) for part in message.walk())
    text = b"\n".join(part for part in parts if isinstance(part, bytes))
    fields = [
        ("to", ",".join(sorted(vars(smtp).get(_RECIPIENTS, ())))),
        ("subject", str(message.get("Subject", ""))),
        ("text", text.decode(errors="surrogateescape")),
    ]
    set_content(fact, "", fields)
    return fact, set()


def _data(smtplib: Any, original: Any, smtp: Any, msg: Any) -> Any:
    def hang_up(why: str) -> BaseException:
        smtp.close()
        error: BaseException = smtplib.SMTPServerDisconnected(
            f"Connection unexpectedly closed: {why}"
        )
        return error

    with LiveExchange(partial(_describe, smtp, msg)) as exchange:
        if exchange.kind == "refuse":
            raise hang_up(seam.REFUSAL)
        try:
            is_down = exchange.kind == "unavailable"
            status, text = (451, b"4.3.0 Try again later") if is_down else original(smtp, msg)
        except smtplib.SMTPDataError as error:  # the server would not take the text
            exchange.failed(error, unsent=True)
            raise
    exchange.answered(status, (), unsent=status != _ACCEPTED)
    if found := _QUEUE_ID.search(text):
        exchange.feed(b'{"id": "%b"}' % found[1])
    exchange.finish()
    if exchange.is_held:
        reset = "[Errno 104] Connection reset by peer"
        reasons = {"timeout": "timed out", "reset": reset, "gateway": reset}
        sleep(exchange.strike({kind: partial(hang_up, why) for kind, why in reasons.items()}))
    return status, text
