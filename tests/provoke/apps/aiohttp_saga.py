"""aiohttp: hold a seat, then charge, and start over on failure. Faulty: the first hold is kept.

Fixed releases it, so it makes two holds of which one stands. Trigger: 503 on /charge.
"""

import asyncio
import sys

import aiohttp


async def main(variant, url):
    async with aiohttp.ClientSession(url, raise_for_status=True) as session:

        async def post(path, key):
            async with session.post(
                path, json={"ref": "12C"}, headers={"Idempotency-Key": key}
            ) as reply:
                return await reply.json()

        for attempt in range(3):
            hold = await post("/holds", f"hold:12C:{attempt}")
            try:
                await post("/charge", "charge:12C")
                return
            except (aiohttp.ClientError, TimeoutError):
                if variant == "fixed":
                    (await session.delete(f"/holds/{hold['id']}")).release()
    sys.exit("could not book")


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
