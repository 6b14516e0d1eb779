"""The errors that reach a caller."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from treadle.runtime._result import Result


class TreadleError(Exception):
    """The base of every error that Treadle raises."""


class ConfigError(TreadleError):
    """Something was set up or called in a way that can't work. The message names the fix."""


class RunBusy(TreadleError):
    """The run has another owner."""


class JournalError(TreadleError):
    """The journal can't be read or written. No write was started without its record."""


class _CarriesResult(TreadleError):
    result: Result[Any]

    def __init__(self, message: str, result: Result[Any]) -> None:
        super().__init__(message)
        self.result = result

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (str(self), self.result)


class Unfinished(_CarriesResult):
    """The answer of a run that is not `done` was asked for."""


class ModelError(_CarriesResult):
    """The vendor failed for good, or kept replying with nothing usable."""


def missing_extra(feature: str, extra: str) -> ConfigError:
    return ConfigError(
        f"{feature} needs the {extra!r} extra. Install Treadle again with it: "
        f"`pip install '.[{extra}]'` in its checkout, or `pip install 'treadle[{extra}] @ git+URL'`."
    )
