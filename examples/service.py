"""A web service that solves for the temperature of a heated plate, and streams its progress.

    python examples/service.py --port 8000 --log events.jsonl
    curl -N 'http://127.0.0.1:8000/solve?size=200&seconds=3'

It needs `pip install fastapi uvicorn`. Each line of an answer is a JSON object, and the last has
the result: at the deadline, the best so far. A client that leaves cancels its run. The header
X-Request-ID of the answer is the `request_id` of that run's events in the log.
"""

import argparse
import contextlib
import json
import secrets
from collections.abc import AsyncIterator
from typing import Annotated, Any, NamedTuple

import numpy as np
import structlog
import uvicorn
from fastapi import Depends, FastAPI, Query, Request
from fastapi.responses import StreamingResponse

import dataflow as df

TOLERANCE = 1e-6
SECONDS_PER_LINE = 0.1


def laplacian(u: Any) -> Any:
    """Negated, and with the plate's edge held at 0."""
    padded = np.pad(u, 1)
    return 4 * u - padded[:-2, 1:-1] - padded[2:, 1:-1] - padded[1:-1, :-2] - padded[1:-1, 2:]


def heating(size: int) -> Any:
    return np.full((size, size), 1 / (size + 1) ** 2)


@df.function
def relax(heat: Any) -> Any:
    """Each step lowers the residual as far as it can, so the latest answer is the best."""
    u, r, residual = np.zeros_like(heat), heat, 1.0
    while residual > TOLERANCE:
        change = laplacian(r)
        step = np.vdot(r, change) / np.vdot(change, change)
        u, r = u + step * r, r - step * change
        residual = np.linalg.norm(r) / np.linalg.norm(heat)
    return u


class Solving(NamedTuple):
    """A request's run."""

    request_id: str
    heat: Any
    run: df.Run


@contextlib.asynccontextmanager
async def lifespan(app: FastAPI) -> AsyncIterator[dict[str, df.Session]]:
    async with df.Session(log=getattr(app.state, "log", None)) as session:
        yield {"session": session}


app = FastAPI(title="Heated plate", lifespan=lifespan)


async def solving(
    request: Request,
    size: Annotated[int, Query(ge=1, le=1000, description="Points along a side.")] = 100,
    seconds: Annotated[float, Query(gt=0, le=600, description="The deadline.")] = 10,
) -> AsyncIterator[Solving]:
    """The run lasts no longer than the answer, however that ends."""
    request_id, heat = secrets.token_hex(8), heating(size)
    with structlog.contextvars.bound_contextvars(request_id=request_id):
        run = request.state.session.start(relax, heat, timeout=seconds, name=f"plate {size}")
    async with run:
        yield Solving(request_id, heat, run)


@app.get("/solve")
async def solve(started: Annotated[Solving, Depends(solving)]) -> StreamingResponse:
    lines = (f"{json.dumps(message)}\n" async for message in messages(started.run, started.heat))
    headers = {"X-Request-ID": started.request_id}
    return StreamingResponse(lines, media_type="application/x-ndjson", headers=headers)


async def messages(run: df.Run, heat: Any) -> AsyncIterator[dict[str, Any]]:
    """Only numbers are passed on. Events and errors hold paths and lines of the server's code."""
    next_line, seconds_left = 0.0, None
    async for event in run:
        if event["event"] == "loop.forecast":
            seconds_left = event["seconds_left"]
        elif event["event"] == "loop.iteration" and event["elapsed"] >= next_line:
            next_line = event["elapsed"] + SECONDS_PER_LINE
            yield {
                "status": "running",
                "iteration": event["iteration"],
                "residual": event["variables"].get("residual", {}).get("value"),
                "seconds_left": seconds_left,
            }
    try:
        yield answer("done", await run, heat)
    except TimeoutError as error:
        # A loop that had only just begun has no state yet.
        yield answer("deadline", error.state.get("relax", {}).get("u", np.zeros_like(heat)), heat)
    except Exception:
        structlog.get_logger().exception("The run failed.", run_id=run.id)
        yield {"status": "failed"}


def answer(status: str, u: Any, heat: Any) -> dict[str, Any]:
    residual = float(np.linalg.norm(heat - laplacian(u)) / np.linalg.norm(heat))
    return {"status": status, "residual": residual, "middle_row": u[len(u) // 2].tolist()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--port", type=int, default=8000)
    parser.add_argument("--log", metavar="FILE", help="for dataflow monitor")
    options = parser.parse_args()
    app.state.log = options.log
    uvicorn.run(app, host="127.0.0.1", port=options.port)


if __name__ == "__main__":
    main()
