"""The client through which our tasks on a Dask worker reach the scheduler.

`distributed.get_client` would make its client the default of the whole process, which for a cluster
of threads is the application's. Their `dask.compute` calls would then go to the cluster.
"""

from typing import Any

import distributed

from dataflow.forks import fork_safe_lock

_PLUGIN = "dataflow-client"

_lock = fork_safe_lock()


class _ClientPlugin(distributed.WorkerPlugin):
    """Keeps a client for as long as its worker lives."""

    def __init__(self, client: Any) -> None:
        self.client = client

    async def teardown(self, worker: distributed.Worker) -> None:
        await self.client.close()


def client_of(worker: Any) -> Any:
    """The worker's one client, which is made on first need. Call it from a task's thread."""
    with _lock:
        if _PLUGIN not in worker.plugins:
            client: Any = distributed.Client(  # type: ignore[no-untyped-call]
                worker.scheduler,
                loop=worker.loop,
                security=worker.security,
                set_as_default=False,
                name="dataflow-worker",
            )
            client.sync(worker.plugin_add, _ClientPlugin(client), _PLUGIN)
        return worker.plugins[_PLUGIN].client
