"""Reaching Temporal: its settings, its outages and its errors."""

import asyncio
import contextlib
import time
from datetime import timedelta

from temporalio.api.workflowservice.v1 import DescribeNamespaceRequest
from temporalio.client import Client, WorkflowFailureError, WorkflowHandle
from temporalio.common import WorkflowIDConflictPolicy
from temporalio.envconfig import ClientConfig
from temporalio.exceptions import ApplicationError
from temporalio.service import RPCError, RPCStatusCode

from treadle.core._errors import ConfigError, TreadleError
from treadle.durable._tickets import Ticket
from treadle.durable._workflow import SILENCE, UNKNOWN_RUN, RunWorkflow

_FIRST_CONTACT_S = 5.0  # A server that has never answered is most often a mistake in the address.
_OUTAGE_S = 30.0
_PAUSE_S = 0.5
_MISTAKES = (
    RPCStatusCode.INVALID_ARGUMENT,
    RPCStatusCode.NOT_FOUND,
    RPCStatusCode.PERMISSION_DENIED,
    RPCStatusCode.UNAUTHENTICATED,
)


class Unreachable(TreadleError):
    """Temporal has answered before, and now doesn't."""


class Temporal:
    """A connection, made on first use. It serves any number of threads and event loops."""

    def __init__(self, where: str | Client) -> None:
        self._client: Client | None = None
        if isinstance(where, Client):
            self._client, self._address = where, where.service_client.config.target_host
        elif isinstance(where, str) and where.strip() and not {*where} & {*"/@"}:
            self._address = where.strip()
        else:  # Not quoted, since a URL may hold a password.
            raise ConfigError("Give Temporal's address as HOST:PORT, such as 'localhost:7233'.")
        self._turns: dict[asyncio.AbstractEventLoop, asyncio.Lock] = {}

    async def client(self) -> Client:
        if self._client is None:
            loop = asyncio.get_running_loop()
            try:
                async with self._turns.setdefault(loop, asyncio.Lock()):
                    self._client = self._client or await self._connect()
            finally:
                self._turns.pop(loop, None)
        return self._client

    async def _connect(self) -> Client:
        """The namespace, TLS and API key come from where Temporal's own tools find them."""
        try:
            settings = ClientConfig.load_client_connect_config()
        except (RuntimeError, OSError, ValueError) as error:
            raise ConfigError(f"Temporal's settings can't be read: {error}") from None
        settings["target_host"] = self._address
        deadline = time.monotonic() + _FIRST_CONTACT_S
        while True:
            try:
                return await Client.connect(**settings, connect_timeout=timedelta(seconds=_FIRST_CONTACT_S))
            except (RuntimeError, ValueError) as error:
                if time.monotonic() > deadline:
                    raise self._mistake(error) from None
            await asyncio.sleep(_PAUSE_S)

    async def check_namespace(self) -> None:
        client = await self.client()
        try:
            await client.workflow_service.describe_namespace(
                DescribeNamespaceRequest(namespace=client.namespace), retry=True
            )
        except RPCError as error:
            raise self._mistake(error) from None

    def _mistake(self, error: Exception) -> ConfigError:
        return ConfigError(
            f"Temporal at {self._address} can't be used ({error}). Check the server and its address, and "
            "TEMPORAL_NAMESPACE, TEMPORAL_API_KEY and TEMPORAL_TLS where it needs them."
        )

    async def dispatch(self, ticket: Ticket, queue: str) -> WorkflowHandle[RunWorkflow, None]:
        """Start the ticket's workflow, or find the one that is under way."""
        client, deadline = await self.client(), time.monotonic() + _OUTAGE_S
        while True:
            try:
                return await client.start_workflow(
                    RunWorkflow.run,
                    ticket,
                    id=ticket.workflow_id(queue),
                    task_queue=queue,
                    task_timeout=SILENCE,
                    id_conflict_policy=WorkflowIDConflictPolicy.USE_EXISTING,
                )
            except RPCError as error:
                if error.status in _MISTAKES:
                    raise self._mistake(error) from None
                if time.monotonic() > deadline:
                    raise Unreachable(
                        f"Temporal at {self._address} doesn't answer ({error}). Try again once it is back."
                    ) from None
            await asyncio.sleep(_PAUSE_S)

    async def follow(self, ticket: Ticket, queue: str, handle: WorkflowHandle[RunWorkflow, None]) -> None:
        """Wait until a worker is done with the ticket. A workflow that is lost or ended is started again."""
        while True:
            try:
                return await handle.result()
            except WorkflowFailureError as failure:
                cause = failure.cause.__cause__
                if isinstance(cause, ApplicationError) and cause.type == UNKNOWN_RUN:
                    raise ConfigError(
                        f"A worker on the queue {queue!r} has no run {ticket.run_id!r} in its journal. Give "
                        "a queue's workers and clients the same journal, and each journal a queue of its own."
                    ) from None
            except RPCError:
                pass
            await asyncio.sleep(_PAUSE_S)
            with contextlib.suppress(Unreachable):
                handle = await self.dispatch(ticket, queue)
