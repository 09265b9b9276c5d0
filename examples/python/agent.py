"""A support agent: it asks before each refund, and follows up two days later.

    acp serve --protocol jsonl -- python3 examples/python/agent.py
    acp chat ADDRESS        # say: Please refund orders 1042 and 1043
"""

import asyncio
import re

from acp_worker import Turn, gather_all, serve_agent

FOLLOW_UP_SECONDS = 2 * 24 * 3600


async def refund_order(key: str, order_id: str) -> dict[str, str]:
    """Stands for a payment service, which takes key as its idempotency key."""
    return {"order": order_id, "receipt": key[:8]}


async def respond(turn: Turn) -> None:
    """Is called from the top after each answer and after a crash. What has completed returns its stored result."""
    if turn.role == "system":
        turn.write(f"Has the refund for {turn.text} arrived?")
        return

    async def find_orders(_key: str) -> list[str]:
        """Stands for a call to a model with `await turn.get_messages()`."""
        for word in ("Looking ", "for ", "order ", "numbers."):
            turn.write(word, content_type="text/acp-reasoning")
            await asyncio.sleep(0.02)
        return list(dict.fromkeys(re.findall(r"\d+", turn.text)))

    order_ids = await turn.run_step("model", find_orders)
    if not order_ids:
        refund_count = await turn.get_state("refund_count") or 0
        turn.write(f"Which order should I refund? Refunds so far: {refund_count}.")
        return

    results = await gather_all(
        *(turn.call_tool(refund_order, {"order_id": order_id}, f"Refund order {order_id}?") for order_id in order_ids)
    )
    for order_id, result in zip(order_ids, results, strict=True):
        if result.get("denied"):
            turn.write(f"Order {order_id} is unchanged.\n")
            continue
        # State and timers commit with the reply.
        turn.send("add_state", name="refund_count", value=1)
        turn.send("schedule", name=f"follow-up/{order_id}", seconds=FOLLOW_UP_SECONDS, text=f"order {order_id}")
        turn.write(f"Order {order_id} is refunded.\n")


if __name__ == "__main__":
    asyncio.run(serve_agent(respond))
