"""A journal of charges, and the export that a payment provider would give for it."""

import json
import random
from datetime import UTC, datetime

CONFIG = """[effects.charge.ledger]
receipt = "id"
key = "Idempotency key"
time = "Created (UTC)"
status = "Status"
"""


def write_pair(folder, rows, seed):
    """Returns the journal, the export and the configuration. One reply in twenty is lost."""
    rng = random.Random(seed)
    journal, export, config = (folder / name for name in ("paid.jsonl", "paid.csv", "paid.toml"))
    config.write_text(CONFIG)
    with open(journal, "w") as lines, open(export, "w") as table:
        print('{"type":"register","effect":"charge","class":"idempotent"}', file=lines)
        print("id,Idempotency key,Created (UTC),Amount,Status", file=table)
        for number in range(rows):
            time = datetime.fromtimestamp(1_772_443_800 + number // 20, UTC)
            receipt, key = f"ch_{rng.getrandbits(80):x}", f"order-{number}:pay"
            line = {"type": "effect", "effect": "charge", "intent": f"order-{number}", "key": key}
            ending = {"outcome": "unknown"} if rng.random() < 0.05 else {"receipt": receipt}
            print(json.dumps(line | ending | {"ts": time.isoformat()}), file=lines)
            if "receipt" in ending or rng.random() < 0.5:
                print(f"{receipt},{key},{time:%m/%d/%Y %H:%M:%S},19.90,Paid", file=table)
    return journal, export, config
