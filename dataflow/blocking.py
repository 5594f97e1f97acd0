"""`run`: the blocking form, for scripts and notebooks."""

from typing import Any

from anyio.from_thread import start_blocking_portal

from dataflow.handle import FolderPath, Run, Target
from dataflow.session import Session


def run(
    fn_or_graph: Target,
    /,
    *args: Any,
    timeout: float | None = None,
    checkpoint: FolderPath | None = None,
    **options: Any,
) -> Any:
    """Run a function or a graph in a session of its own, and return its result.

    `options` are those of `Session`. Ctrl-C stops the computation.
    """
    session = Session(**options)

    async def main() -> Run:
        async with session:
            handle = session._start(fn_or_graph, args, timeout, checkpoint, keep_events=False)
            await handle._wait()
            return handle

    # The event loop gets a thread of its own, as in a notebook this one already has a loop.
    with start_blocking_portal() as portal:
        finished = portal.call(main)
    return finished._outcome()
