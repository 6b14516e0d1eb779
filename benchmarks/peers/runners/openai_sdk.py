"""The loop that people write by hand."""

import json

from jobs import declaration
from openai import AsyncOpenAI


def build(base_url, model, functions):
    create = AsyncOpenAI(base_url=base_url, api_key="unused").chat.completions.create
    by_name = {function.__name__: function for function in functions}
    tools = [declaration(function) for function in functions]

    async def run(prompt):
        messages = [{"role": "user", "content": prompt}]
        while True:
            message = (await create(model=model, messages=messages, tools=tools)).choices[0].message
            if not message.tool_calls:
                return message.content
            messages.append(message)
            for call in message.tool_calls:
                result = await by_name[call.function.name](**json.loads(call.function.arguments))
                messages.append({"role": "tool", "tool_call_id": call.id, "content": result})

    async def stream(prompt):
        chunks = await create(
            model=model, messages=[{"role": "user", "content": prompt}], tools=tools, stream=True
        )
        return "".join([chunk.choices[0].delta.content or "" async for chunk in chunks if chunk.choices])

    return run, stream
