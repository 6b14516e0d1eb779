"""The tools are plain functions, and so writes: each one's start is synced to disk."""

from runners import treadle_plain


def build(base_url, model, functions):
    return treadle_plain.build(base_url, model, functions, journal="runs.db")
