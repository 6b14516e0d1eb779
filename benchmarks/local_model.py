"""How often the embedded model gets a two-tool question right: python benchmarks/local_model.py [MODEL]

A try counts if the run is done, both tools succeeded, and the answer holds both numbers. The other
questions played no part in choosing the prompt. Keep it so: tune on questions of your own.
"""

import re
import sys
import time

from treadle import Agent, ModelError
from treadle.tools import calculate, now, word_count

README = ("What is (12 + 5) * 3, and how many words are in 'the quick brown fox jumps'?", "51", "5")
OTHERS = [
    ("What is (9 + 14) * 6, and how many words are in 'a stitch in time saves nine'?", "138", "6"),
    ("How many words are in 'better late than never', and what is 81 / 9 + 20?", "4", "29"),
    ('Compute 17 * 17 - 40 and count the words in "we sailed north until the ice closed in".', "249", "8"),
    ("What's (250 - 75) / 5? Also, how many words does 'good morning everyone' have?", "35", "3"),
    ("Count the words in 'rain in Spain stays mainly in the plain', then work out 13 * 21.", "8", "273"),
    ("I need two things: the value of 3.5 * (8 + 3), and the word count of 'hello world'.", "38.5", "2"),
    ("What is 7 times 86, and how many words are there in 'fortune favours the bold'?", "602", "4"),
    ("Tell me how long 'time flies like an arrow' is in words, and what 999 + 2468 comes to.", "5", "3467"),
    ("What is the square root of 1764, and how many words are in 'keep calm and carry on'?", "42", "5"),
    ("what is (6+7)*(15-4) and how many words are in the sentence 'my cat sleeps all day long'", "143", "6"),
]


def succeeds(agent, question, *numbers):
    started = time.perf_counter()
    try:
        *_, finished = agent.stream_sync(question)
        result = finished.result
    except ModelError as error:
        result = error.result
    used = {call.tool for call in result.calls if call.outcome == "ok"}
    said = set(re.findall(r"\d+(?:\.\d+)?", result.partial.replace(",", "")))
    right = result.status == "done" and used >= {"calculate", "word_count"} and said >= set(numbers)
    print(f"{'right' if right else 'WRONG'} {time.perf_counter() - started:3.0f} s  {question}")
    print(f"             {result.status}, {sorted(used)}: {result.partial!r}", flush=True)
    return right


def main(model="local"):
    agent = Agent(model, tools=[calculate, word_count, now])
    for title, cases in (("The README's question", [README] * 10), ("Other questions", OTHERS)):
        print(f"{title}: {sum(succeeds(agent, *case) for case in cases)} of {len(cases)}\n")


if __name__ == "__main__":
    main(*sys.argv[1:])
