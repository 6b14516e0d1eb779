"""A support agent behind a small web server. Refunds wait for a person, and survive a restart.

    SUPPORT_TOKEN=secret python examples/support_agent.py --model anthropic:claude-sonnet-4-5

    PUT  /tickets/881                  {"message": "Please refund order 17"}
    GET  /tickets/881
    POST /tickets/881/pauses/PAUSE_ID  {"decision": "approve"}  (or deny, again, settle; and a "note")

Every request needs the header `Authorization: Bearer secret`, and any may be sent twice.
"""

import argparse
import hmac
import os
import sqlite3
from contextlib import closing
from typing import Annotated, Literal

from aiohttp import web
from pydantic import BaseModel, Field, ValidationError

from treadle import Agent, Approve, ConfigError, Context, Deny, ModelError, RunBusy, Settle, ToolError, tool

SCHEMA = """
CREATE TABLE IF NOT EXISTS orders (id INTEGER PRIMARY KEY, item TEXT, cents INTEGER);
CREATE TABLE IF NOT EXISTS refunds (key TEXT PRIMARY KEY, order_id INTEGER, cents INTEGER);
INSERT OR IGNORE INTO orders VALUES (17, 'Kettle', 4000), (18, 'Toaster', 2500);
"""
LEFT = "cents - (SELECT total(cents) FROM refunds WHERE order_id = orders.id)"


class Shop:
    def __init__(self, path):
        self.path = path
        with closing(sqlite3.connect(path)) as database:
            database.executescript(SCHEMA)

    @tool(effect="read")
    def find_order(self, order_id: int) -> dict:
        """Look up an order, and how much of it can still be refunded."""
        with closing(sqlite3.connect(self.path)) as database:
            row = database.execute(f"SELECT item, {LEFT} FROM orders WHERE id = ?", [order_id]).fetchone()
        if row is None:
            raise ToolError(f"There is no order {order_id}.")
        return {"item": row[0], "refundable_cents": int(row[1])}

    @tool(effect="destructive")
    def refund(self, order_id: int, cents: Annotated[int, Field(gt=0)], context: Context) -> str:
        """Pay money back to the customer."""
        insert = f"INSERT INTO refunds SELECT ?1, id, ?2 FROM orders WHERE id = ?3 AND {LEFT} >= ?2"
        with closing(sqlite3.connect(self.path)) as database, database:
            if not database.execute(insert, [context.idempotency_key, cents, order_id]).rowcount:
                raise ToolError(f"Order {order_id} doesn't have {cents} cents left to refund.")
        return f"Refunded {cents} cents."


class Ticket(BaseModel):
    message: str


class Answer(BaseModel):
    decision: Literal["approve", "again", "deny", "settle"]
    note: str = ""

    def as_decision(self):
        if self.decision in ("approve", "again"):
            return Approve(again=self.decision == "again")
        return Deny(self.note) if self.decision == "deny" else Settle(self.note)


def make_app(agent, token):
    @web.middleware
    async def respond(request, handler):
        given = request.headers.get("Authorization", "")
        if not (given.isascii() and hmac.compare_digest(given, f"Bearer {token}")):
            raise web.HTTPUnauthorized
        try:
            result = await handler(request)
        except (ConfigError, ValidationError, RunBusy) as error:
            return web.json_response({"error": str(error)}, status=409 if isinstance(error, RunBusy) else 400)
        except ModelError as error:  # The run is kept, and the same request goes on with it.
            return web.json_response({"error": str(error)}, status=502)
        pending = [
            {"id": p.id, "tool": p.tool, "arguments": p.arguments, "reason": p.reason} for p in result.pending
        ]
        reply = result.text if result.status == "done" else None
        return web.json_response({"status": result.status, "reply": reply, "pending": pending})

    async def open_ticket(request):
        ticket = Ticket.model_validate_json(await request.read())
        return await agent.run(ticket.message, run_id=request.match_info["ticket"])

    async def read_ticket(request):
        return await agent.get(request.match_info["ticket"])

    async def decide(request):
        decision = Answer.model_validate_json(await request.read()).as_decision()
        return await agent.resume(request.match_info["ticket"], {request.match_info["pause"]: decision})

    app = web.Application(middlewares=[respond])
    app.router.add_put("/tickets/{ticket}", open_ticket)
    app.router.add_get("/tickets/{ticket}", read_ticket)
    app.router.add_post("/tickets/{ticket}/pauses/{pause}", decide)
    return app


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--model", default=os.environ.get("TREADLE_MODEL", "local"))
    parser.add_argument("--journal", default="support-runs.db", help="a path, or a postgresql:// URL")
    parser.add_argument("--port", type=int, default=8080)
    options = parser.parse_args()
    token = os.environ.get("SUPPORT_TOKEN") or parser.error(
        "set SUPPORT_TOKEN to the token that staff will send"
    )

    shop = Shop("shop.db")
    agent = Agent(
        options.model,
        instructions="You answer a shop's support tickets. Look an order up before you refund it.",
        tools=[shop.find_order, shop.refund],
        journal=options.journal,
    )
    web.run_app(make_app(agent, token), host="127.0.0.1", port=options.port)


if __name__ == "__main__":
    main()
