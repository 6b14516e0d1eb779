"""Answer a question from a SQLite database, and show the queries that the answer rests on.

    python examples/ask_database.py shop.db "Which customer spent the most?" --model openai:gpt-5

The model can't change the database, so nothing needs approval.
"""

import argparse
import json
import os
import sys

from treadle import Agent, Limits, TreadleError
from treadle.tools import SQLite, now

INSTRUCTIONS = """\
Answer the user's question from the database. Let SQL do the counting and the arithmetic.
Look at a few values of a column before you filter on it. If the data can't answer the question, say so.
"""


def ask(model, database, question):
    """The answer, and the queries that succeeded."""
    agent = Agent(model, instructions=INSTRUCTIONS, tools=[SQLite(database), now], limits=Limits(steps=15))
    result = agent.run_sync(question)
    queries = [call.arguments["sql"] for call in result.calls if (call.tool, call.outcome) == ("query", "ok")]
    return result.text, queries


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("database")
    parser.add_argument("question")
    parser.add_argument("--model", default=os.environ.get("TREADLE_MODEL", "local"))
    options = parser.parse_args()

    answer, queries = ask(options.model, options.database, options.question)
    print(json.dumps({"answer": answer, "queries": queries}, indent=2))


if __name__ == "__main__":
    try:
        main()
    except TreadleError as error:
        sys.exit(str(error))
