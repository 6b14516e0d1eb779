from treadle import Agent, Limits, Model, TextDelta


def build(base_url, model, functions, journal=None):
    agent = Agent(
        Model(f"openai-chat:{model}", base_url=base_url, api_key="unused"),
        tools=functions,
        limits=Limits(steps=200),
        journal=journal,
    )

    async def run(prompt):
        return (await agent.run(prompt)).text

    async def stream(prompt):
        return "".join([event.text async for event in agent.stream(prompt) if isinstance(event, TextDelta)])

    return run, stream
