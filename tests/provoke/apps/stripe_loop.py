"""The stripe SDK in a hand-written loop. Faulty: it leans on the SDK's automatic key.

That key covers the SDK's own two retries, but not the loop's. Trigger: drop on /v1/payment_intents,
3 times.
"""

import sys

import stripe


def main(variant, url):
    stripe.enable_telemetry = False
    stripe.api_key, stripe.api_base = "sk_test_dummy", url
    options = {"idempotency_key": "pay:o-1"} if variant == "fixed" else {}
    for _ in range(2):
        try:
            stripe.PaymentIntent.create(
                amount=500, currency="usd", metadata={"ref": "o-1"}, **options
            )
            return
        except stripe.APIConnectionError:
            continue
    sys.exit("could not charge")


if __name__ == "__main__":
    main(*sys.argv[1:])
