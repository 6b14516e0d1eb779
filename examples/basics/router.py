"""Declarations that you already have, with one function that routes their calls. The data is made up."""

import os

from treadle import Agent, Tool

CELSIUS = {"Paris": 18, "Tokyo": 24}
PER_DOLLAR = {"USD": 1, "EUR": 0.9, "JPY": 150}
CURRENCY = {"type": "string", "enum": list(PER_DOLLAR)}
DECLARATIONS = [
    {
        "name": "get_weather",
        "description": "The temperature in a city.",
        "parameters": {
            "type": "object",
            "properties": {"city": {"type": "string", "enum": list(CELSIUS)}},
            "required": ["city"],
        },
    },
    {
        "name": "convert_currency",
        "description": "Convert an amount of money.",
        "parameters": {
            "type": "object",
            "properties": {"amount": {"type": "number"}, "from": CURRENCY, "to": CURRENCY},
            "required": ["amount", "from", "to"],
        },
    },
]


def route(name, arguments):
    if name == "get_weather":
        return f"{CELSIUS[arguments['city']]} C"
    dollars = arguments["amount"] / PER_DOLLAR[arguments["from"]]
    return f"{dollars * PER_DOLLAR[arguments['to']]:.2f} {arguments['to']}"


agent = Agent(os.environ.get("TREADLE_MODEL", "local"), tools=Tool.routed(DECLARATIONS, route, effect="read"))
print(agent.run_sync("How warm is it in Tokyo, and what is 100 USD in JPY?").text)
