"""Messages, events, limits and the rules of a run. No I/O, and no import from the rest of Treadle."""
