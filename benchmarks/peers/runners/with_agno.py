from agno.agent import Agent
from agno.models.openai import OpenAIChat


def build(base_url, model, functions):
    agent = Agent(
        model=OpenAIChat(id=model, base_url=base_url, api_key="unused"), tools=functions, telemetry=False
    )

    async def run(prompt):
        return (await agent.arun(prompt)).content

    async def stream(prompt):
        events = agent.arun(prompt, stream=True)
        return "".join([event.content or "" async for event in events if event.event == "RunContent"])

    return run, stream
