"""Real processes for a millisecond each, forked from the test's own warm one."""

import multiprocessing
import os
import signal
import traceback
import warnings

import pytest

PATIENCE_S = 60


def _context(method="fork"):
    if not hasattr(os, "fork"):
        pytest.skip("This system has no fork.")
    return multiprocessing.get_context(method)


def event():
    return _context().Event()


def barrier(parties):
    return _context().Barrier(parties, timeout=PATIENCE_S)


def die():
    os.kill(os.getpid(), signal.SIGKILL)


class Killed(Exception):
    """The child ended without an answer."""


class Child:
    """Calls a function in another process. Leaving its `with` block kills that process.

    A `fresh` one is a new interpreter instead of a fork.
    """

    def __init__(self, function, *arguments, fresh=False):
        context = _context("spawn" if fresh else "fork")
        self._answers, answer = context.Pipe(duplex=False)
        self._process = context.Process(target=_answer, args=(answer, function, arguments))
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", DeprecationWarning)  # about threads, which the journals see to
            self._process.start()
        answer.close()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.kill()

    def signal(self, number):
        os.kill(self._process.pid, number)

    def kill(self):
        self._process.kill()
        self._process.join()

    def has_ended(self, within_s):
        return self._answers.poll(within_s)

    def result(self, within_s=PATIENCE_S):
        """What the function returned. Raises what it raised, or `Killed`."""
        with self:
            assert self.has_ended(within_s), "the child hangs"
            try:
                value, error = self._answers.recv()
            except EOFError:
                raise Killed from None
        if error:
            raise error
        return value


def _answer(pipe, function, arguments):
    try:
        pipe.send((function(*arguments), None))
    except BaseException as error:
        error.add_note(f"In the child:\n{traceback.format_exc()}")
        pipe.send((None, error))
