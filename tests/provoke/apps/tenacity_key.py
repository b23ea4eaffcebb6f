"""requests + tenacity. Faulty: the key is made inside the retried function.

Trigger: drop on /charge.
"""

import sys
import uuid

import requests
from tenacity import retry, stop_after_attempt, wait_fixed


def main(variant, url):
    key_of_order = str(uuid.uuid4())

    @retry(stop=stop_after_attempt(4), wait=wait_fixed(0.01), reraise=True)
    def charge():
        key = str(uuid.uuid4()) if variant == "faulty" else key_of_order
        body = {"ref": "o-1", "cents": 500}
        reply = requests.post(
            f"{url}/charge", json=body, headers={"Idempotency-Key": key}, timeout=3
        )
        reply.raise_for_status()

    charge()


if __name__ == "__main__":
    main(*sys.argv[1:])
