"""Many runs of one agent, under one cap on dollars and one pace."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable
from typing import Any

from treadle.core._errors import ConfigError, ModelError
from treadle.core._limits import Limits, Meter, Scope
from treadle.runtime._result import Result
from treadle.runtime._traffic import Traffic


def batch_traffic(usd: float | None) -> Traffic:
    return Traffic(None if usd is None else Scope(Meter(), Limits(steps=None, calls=None, usd=usd)))


def check_concurrency(concurrency: object) -> None:
    if isinstance(concurrency, bool) or not isinstance(concurrency, int) or concurrency < 1:
        raise ConfigError(f"concurrency must be a whole number from 1 up, not {concurrency!r}.")


async def for_each[T](items: Iterable[T], work: Callable[[T], Awaitable[None]], concurrency: int) -> None:
    """Take `items` lazily, `concurrency` at a time. An exception cancels the rest and is raised as it is."""
    check_concurrency(concurrency)
    free = asyncio.Semaphore(concurrency)

    async def take(item: T) -> None:
        await work(item)
        free.release()

    try:
        async with asyncio.TaskGroup() as group:
            for item in items:
                await free.acquire()
                group.create_task(take(item))
    except ExceptionGroup as errors:
        raise errors.exceptions[0] from None


async def run_all[T](
    items: Iterable[T], run: Callable[[T], Awaitable[Result[Any]]], concurrency: int
) -> list[Result[Any]]:
    """The results in the order of `items`. A run that failed is a result like any other."""
    results: dict[int, Result[Any]] = {}

    async def work(numbered: tuple[int, T]) -> None:
        try:
            results[numbered[0]] = await run(numbered[1])
        except ModelError as error:
            results[numbered[0]] = error.result

    await for_each(enumerate(items), work, concurrency)
    return [results[number] for number in range(len(results))]


def prompts_of[T](prompts: Iterable[T]) -> Iterable[T]:
    if isinstance(prompts, str):
        raise ConfigError("run_many takes a list of prompts. For one, use run.")
    return prompts
