from pydantic_ai import Agent, UsageLimits
from pydantic_ai.models.openai import OpenAIChatModel
from pydantic_ai.providers.openai import OpenAIProvider


def build(base_url, model, functions):
    provider = OpenAIProvider(base_url=base_url, api_key="unused")
    agent, limits = (
        Agent(OpenAIChatModel(model, provider=provider), tools=functions),
        UsageLimits(request_limit=200),
    )

    async def run(prompt):
        return (await agent.run(prompt, usage_limits=limits)).output

    async def stream(prompt):
        async with agent.run_stream(prompt) as result:
            return "".join([text async for text in result.stream_text(delta=True, debounce_by=None)])

    return run, stream
