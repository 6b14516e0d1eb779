"""How quickly runs are listed and drawn: python benchmarks/page.py [--screenshot docs/images/run.png]

Times `treadle show --html` and Chromium on a run of 1,000 steps, beside an empty page, and `treadle runs` on
10,000 runs. With --screenshot it draws a short run instead, whose replies and token counts are scripted.
"""

import argparse
import asyncio
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from support import server
from support.browser import CHROMIUM, MISSING, open_page
from support.server import Fail, Say, Server

from treadle import Agent, Approve, Limits, tool
from treadle.testing import ScriptedModel, call

TREADLE = Path(sys.executable).with_name("treadle")


@tool(effect="read")
async def find_order(order_id: str) -> dict:
    """Look up an order."""
    await asyncio.sleep(0.5)
    return {"id": order_id, "item": "Cast-iron teapot", "paid_cents": 6400}


@tool(effect="read")
async def track_parcel(order_id: str) -> str:
    """Ask the carrier where a parcel is."""
    await asyncio.sleep(1.3)
    return "Delivered on 2 March. The driver noted a crushed corner."


@tool(effect="read")
async def past_claims(email: str) -> list:
    """List a customer's earlier claims."""
    await asyncio.sleep(0.8)
    return []


@tool(effect="read")
async def search_policy(query: str) -> str:
    """Search the returns policy."""
    await asyncio.sleep(0.4)
    return "4.2: Goods damaged in transit are refunded in full within 30 days, and need not be returned."


@tool(effect="destructive")
async def refund(order_id: str, cents: int) -> str:
    """Pay money back to the customer."""
    await asyncio.sleep(0.9)
    return f"Refund rf_2291 issued: {cents / 100:.2f} USD"


async def send_email(to: str, subject: str) -> str:
    """Write to the customer."""
    await asyncio.sleep(0.5)
    return "Sent."


def support_ticket(journal):
    call, email = server.call, "customer@example.com"
    look_up = [call("find_order", order_id="A-1742"), call("track_parcel", order_id="A-1742")]
    ask = call("policy_desk", prompt="Is damage in transit refunded in full?")
    answer = (
        "The carrier confirms that the parcel was damaged, so I refunded the full $64.00 (rf_2291) under "
        "section 4.2 and emailed the customer. The teapot need not be returned."
    )
    script = [
        Say(
            "I'll check the order, the delivery and earlier claims.",
            [*look_up, call("past_claims", email=email)],
            usage=(1840, 164),
            delay=1.2,
        ),
        Fail(529, "Overloaded"),
        Say("The driver noted damage. Checking the policy.", [ask], usage=(2310, 88, 1792), delay=0.9),
        Say("", [call("search_policy", query="damaged in transit")], usage=(720, 41), delay=0.5),
        Say("Yes: section 4.2, within 30 days.", usage=(845, 37), delay=0.5),
        Say(
            "It qualifies for a full refund.",
            [call("refund", order_id="A-1742", cents=6400)],
            usage=(2475, 96, 2304),
            delay=1,
        ),
        Say(
            "",
            [call("send_email", to=email, subject="Your refund for order A-1742")],
            usage=(2620, 212, 2432),
            delay=1.4,
        ),
        Say(answer, usage=(2870, 71, 2560), delay=0.9),
    ]
    with Server(script) as vendor:
        desk = Agent(vendor.model("anthropic", "claude-haiku-4-5"), tools=[search_policy])
        tools = [find_order, track_parcel, past_claims, desk.as_tool("policy_desk", "Ask about policy.")]
        agent = Agent(
            vendor.model("anthropic", "claude-sonnet-4-5"),
            tools=[*tools, refund, send_email],
            instructions="You handle support tickets for a kitchenware shop. Check before you pay.",
            journal=journal,
        )
        prompt = f"Order A-1742 arrived cracked, and {email} wants their money back. Sort it out."
        paused = agent.run_sync(prompt, run_id="ticket-881")
        time.sleep(4)
        return agent.resume_sync(paused, {paused.pending[0].id: Approve()}).run_id


def screenshot(folder, picture):
    journal, page = folder / "runs.db", folder / "run.html"
    treadle("show", support_ticket(journal), "--journal", journal, "--html", page)
    closed = page.read_text("utf-8")
    row = closed.rindex("<details", 0, closed.index("<bdi>refund</bdi>"))
    page.write_text(closed[:row] + closed[row:].replace("<details", "<details open", 1), "utf-8")
    open_page(page, f"--screenshot={picture}", "--window-size=1240,1060", "--hide-scrollbars")


@tool(effect="read")
async def fetch_page(number: int) -> dict:
    """Fetch a page of records."""
    return {"page": number, "rows": [{"id": number * 20 + row, "name": f"record {row}"} for row in range(20)]}


def treadle(*arguments):
    subprocess.run([TREADLE, *arguments], check=True, capture_output=True)


def median_s(work, *arguments):
    def once():
        started = time.perf_counter()
        work(*arguments)
        return time.perf_counter() - started

    return statistics.median(once() for _ in range(5))


def time_page(folder):
    journal, page, empty = folder / "long.db", folder / "long.html", folder / "empty.html"
    script = [*([f"Now page {n}.", call("fetch_page", number=n)] for n in range(999)), "That is all."]
    agent = Agent(
        ScriptedModel(script), tools=[fetch_page], limits=Limits(steps=None, calls=None), journal=journal
    )
    result = agent.run_sync("Read every page.")
    writing = median_s(treadle, "show", result.run_id, "--journal", journal, "--html", page)
    print(f"show --html, {result.steps:,} steps: {writing:.2f} s, {page.stat().st_size / 1e6:.1f} MB")
    empty.write_text("<!doctype html><title>Empty</title>")
    flags = f"--screenshot={folder / 'page.png'}", "--window-size=1240,1000"
    full, bare = (median_s(open_page, each, *flags) for each in (page, empty))
    print(f"Chromium, from launch to picture: {full:.2f} s; an empty page {bare:.2f} s ({full / bare:.2f}x)")


def time_list(folder):
    def reply(request):
        return call("fetch_page", number=len(request.messages)) if len(request.messages) < 5 else "Done."

    journal = folder / "many.db"
    agent = Agent(ScriptedModel(reply), tools=[fetch_page], journal=journal)
    agent.run_many_sync([f"Task {n}" for n in range(10_000)])
    for flags in (("--limit", "40"), ("--status", "paused"), ()):
        took = median_s(treadle, "runs", "--journal", journal, *flags)
        print(f"{' '.join(['runs', *flags])}, 10,000 runs of 3 steps: {took:.2f} s")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--screenshot", type=Path, metavar="FILE")
    picture = parser.parse_args().screenshot
    if not CHROMIUM:
        sys.exit(MISSING)
    with tempfile.TemporaryDirectory() as scratch:
        if picture:
            screenshot(Path(scratch), picture.resolve())
        else:
            time_page(Path(scratch))
            time_list(Path(scratch))
