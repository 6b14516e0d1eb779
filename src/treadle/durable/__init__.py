"""Runs on many machines. Temporal places them and notices dead workers, and PostgreSQL holds the journal."""

from treadle.core._errors import missing_extra

try:
    import temporalio  # noqa: F401
except ImportError as error:
    raise missing_extra("Running on Temporal", "durable") from error

from treadle.durable._remote import RemoteAgent
from treadle.durable._worker import activities, worker
from treadle.durable._workflow import RunWorkflow

__all__ = ["RemoteAgent", "RunWorkflow", "activities", "worker"]
