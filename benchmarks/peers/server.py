"""A loopback server that plays the jobs in all four protocols, and does as little work as it can."""

import asyncio
import contextlib
import functools
import re
import subprocess
import sys
import time
from pathlib import Path

from jobs import RECEIPT, Job

sys.path.insert(0, str(Path(__file__).parents[2] / "tests"))

# By the request's path: the protocol, and what occurs once for each tool result.
PROTOCOLS = {
    b"/chat/completions": ("openai-chat", b'"tool_call_id"'),
    b"/responses": ("openai-responses", b'"function_call_output"'),
    b"/messages": ("anthropic", b'"tool_result"'),
    b"enerateContent": ("gemini", b'"functionResponse"'),
}


@functools.cache
def response(protocol, job, step, receipts, stream):
    from support.replies import render
    from support.server import Call, Say

    if step + 1 < job.steps:
        say = Say(
            calls=[Call(f"lookup_{step % job.tools}", {"record": step, "region": "eu"}, f"call_{step}")]
        )
    else:
        say = Say(job.words(receipts))
    chunks = [c.encode() if isinstance(c, str) else c for c in render(protocol, say, stream)]
    head = b"HTTP/1.1 200 OK\r\nContent-Type: %s\r\n%s\r\n\r\n"
    if not stream:
        return [head % (b"application/json", b"Content-Length: %d" % len(chunks[0])) + chunks[0]]
    framed = [b"%x\r\n%s\r\n" % (len(chunk), chunk) for chunk in chunks]
    return [
        head % (b"text/event-stream", b"Transfer-Encoding: chunked"),
        *framed[:-1],
        framed[-1] + b"0\r\n\r\n",
    ]


async def serve(reader, writer):
    with contextlib.suppress(asyncio.IncompleteReadError, ConnectionError), contextlib.closing(writer):
        while head := await reader.readuntil(b"\r\n\r\n"):
            body = await reader.readexactly(int(re.search(rb"(?i)content-length: (\d+)", head)[1]))
            protocol, marker = next(value for path, value in PROTOCOLS.items() if path in head)
            job = Job.named(re.search(rb"job(-\d+)+", head if protocol == "gemini" else body)[0].decode())
            stream = b"alt=sse" in head or b'"stream":true' in body or b'"stream": true' in body
            if job.delay_ms:
                await asyncio.sleep(job.delay_ms / 1000)
            chunks = response(protocol, job, body.count(marker), body.count(RECEIPT.encode()), stream)
            for chunk in chunks if job.gap_us else [b"".join(chunks)]:
                writer.write(chunk)
                if job.gap_us:
                    time.sleep(job.gap_us / 1e6)


@contextlib.contextmanager
def running():
    """Yield the address of a server in a process of its own."""
    with subprocess.Popen([sys.executable, __file__], stdout=subprocess.PIPE, text=True) as process:
        try:
            yield process.stdout.readline().strip()
        finally:
            process.terminate()


async def main():
    server = await asyncio.start_server(serve, "127.0.0.1", 0, backlog=4096, limit=2**24)
    print(f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}", flush=True)
    await server.serve_forever()


if __name__ == "__main__":
    asyncio.run(main())
