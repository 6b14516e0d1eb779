"""The workflow: one activity, tried until the run stops.

An activity for each step would cost a hundred times the loop's own work, and meet Temporal's limits on
payloads and histories. So the journal is the record of a run, and Temporal only keeps someone driving it.
"""

from datetime import timedelta

from temporalio import workflow
from temporalio.common import Priority, RetryPolicy
from temporalio.exceptions import ActivityError, ApplicationError

from treadle.durable._tickets import Ticket

ACTIVITY = "treadle.drive"
UNKNOWN_RUN = "treadle.UnknownRun"  # the failure of a worker whose journal doesn't hold the run

# A frozen worker's open polls each swallow a task, and this is how long until that one is sent elsewhere.
SILENCE = timedelta(seconds=2)

_FIRST_IN_LINE = Priority(priority_key=1)  # A run that lost its worker goes ahead of those yet to begin.
_ONCE = RetryPolicy(maximum_attempts=1)
_UNTIL_DONE = RetryPolicy(initial_interval=timedelta(seconds=0.1), maximum_interval=timedelta(seconds=0.5))


# The sandbox would import Treadle afresh for each workflow, to guard these few lines.
@workflow.defn(name="treadle.run", sandboxed=False)
class RunWorkflow:
    """Keeps a worker on a run until it stops. `RemoteAgent` starts it, and only `abandon` calls a run off."""

    @workflow.run
    async def run(self, ticket: Ticket) -> None:
        priority, retries = Priority.default, _ONCE
        while True:
            try:
                await workflow.execute_activity(
                    ACTIVITY,
                    ticket,
                    start_to_close_timeout=timedelta(days=365),  # A run has limits of its own.
                    heartbeat_timeout=SILENCE,
                    retry_policy=retries,
                    priority=priority,
                )
                return
            except ActivityError as error:
                # Not even a cancellation ends this, since the run would stay queued with no one to take it.
                if isinstance(error.cause, ApplicationError) and error.cause.type == UNKNOWN_RUN:
                    raise
            priority, retries = _FIRST_IN_LINE, _UNTIL_DONE
