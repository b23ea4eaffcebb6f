"""requests: notify twelve customers, and run the batch again if one is refused. Faulty: no keys.

A refusal of the first call does no harm. Trigger: 503 on /notify, skip 1.
"""

import sys

import requests


def main(variant, url):
    session = requests.Session()
    for _ in range(3):
        try:
            for customer in (f"c-{number}" for number in range(12)):
                headers = {"Idempotency-Key": f"delay:{customer}"} if variant == "fixed" else {}
                reply = session.post(
                    f"{url}/notify", json={"ref": customer}, headers=headers, timeout=3
                )
                reply.raise_for_status()
            return
        except requests.HTTPError as error:
            if error.response.status_code not in (429, 503):
                raise
    sys.exit("could not notify")


if __name__ == "__main__":
    main(*sys.argv[1:])
