"""Bare aiohttp and msgspec. It checks nothing, retries nothing and records nothing."""

import aiohttp
from jobs import declaration
from msgspec.json import decode, encode


def build(base_url, model, functions):
    session = aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0), headers={"Content-Type": "application/json"}
    )
    url, by_name = f"{base_url}/chat/completions", {function.__name__: function for function in functions}
    fixed = {"model": model, "tools": [declaration(function) for function in functions]}

    async def run(prompt):
        messages = [{"role": "user", "content": prompt}]
        while True:
            async with session.post(url, data=encode({**fixed, "messages": messages})) as response:
                message = decode(await response.read())["choices"][0]["message"]
            if not message.get("tool_calls"):
                return message["content"]
            messages.append(message)
            for call in message["tool_calls"]:
                result = await by_name[call["function"]["name"]](**decode(call["function"]["arguments"]))
                messages.append({"role": "tool", "tool_call_id": call["id"], "content": result})

    async def stream(prompt):
        body = encode({**fixed, "messages": [{"role": "user", "content": prompt}], "stream": True})
        pieces, rest = [], b""
        async with session.post(url, data=body) as response:
            async for chunk in response.content.iter_any():
                *events, rest = (rest + chunk).split(b"\n\n")
                for event in events:
                    if event.startswith(b"data: {") and (choices := decode(event[6:])["choices"]):
                        pieces.append(choices[0]["delta"].get("content") or "")
        return "".join(pieces)

    return run, stream
