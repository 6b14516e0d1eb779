from agents import Agent, OpenAIChatCompletionsModel, Runner, function_tool, set_tracing_disabled
from openai import AsyncOpenAI


def build(base_url, model, functions):
    set_tracing_disabled(True)
    chat = OpenAIChatCompletionsModel(model, AsyncOpenAI(base_url=base_url, api_key="unused"))
    agent = Agent(name="agent", model=chat, tools=[function_tool(function) for function in functions])

    async def run(prompt):
        return (await Runner.run(agent, prompt, max_turns=200)).final_output

    async def stream(prompt):
        events = Runner.run_streamed(agent, prompt).stream_events()
        raw = [event.data async for event in events if event.type == "raw_response_event"]
        return "".join(data.delta for data in raw if data.type == "response.output_text.delta")

    return run, stream
