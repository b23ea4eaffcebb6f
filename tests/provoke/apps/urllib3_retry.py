"""urllib3's Retry, told to retry every method. Faulty: the POST has no key.

Two equal reminders are meant, so equal calls alone prove nothing. Trigger: drop on /email.
"""

import sys

import urllib3


def main(variant, url):
    retries = urllib3.Retry(total=3, allowed_methods=None, status_forcelist=[429, 503, 504])
    pool = urllib3.PoolManager(retries=retries, timeout=3)
    for turn in range(2):
        headers = {"Idempotency-Key": f"reminder:c-41:{turn}"} if variant == "fixed" else {}
        pool.request(
            "POST", f"{url}/email", json={"ref": "c-41", "text": "Reminder"}, headers=headers
        )


if __name__ == "__main__":
    main(*sys.argv[1:])
