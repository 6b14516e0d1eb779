from langchain.agents import create_agent
from langchain_openai import ChatOpenAI


def build(base_url, model, functions):
    agent = create_agent(ChatOpenAI(model=model, base_url=base_url, api_key="unused"), functions)

    async def run(prompt):
        state = await agent.ainvoke({"messages": [("user", prompt)]}, {"recursion_limit": 1000})
        return state["messages"][-1].content

    async def stream(prompt):
        chunks = agent.astream({"messages": [("user", prompt)]}, stream_mode="messages")
        return "".join([chunk.content async for chunk, _ in chunks])

    return run, stream
