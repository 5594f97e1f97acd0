"""No event is lost under any of the ways in which structlog's manual joins it to `logging`."""

import json
import logging

import pytest
import structlog
from structlog import stdlib

import dataflow as df

COMMON = [stdlib.filter_by_level, stdlib.add_logger_name, stdlib.add_log_level]
RENDERERS = {
    "in structlog": (structlog.processors.JSONRenderer(), lambda record: json.loads(record.msg)),
    "in a formatter": (stdlib.ProcessorFormatter.wrap_for_formatter, lambda record: record.msg),
    **{
        name: (getattr(stdlib, name), lambda record: vars(record) | {"event": record.msg})
        for name in ("render_to_log_kwargs", "render_to_log_args_and_kwargs")
        if hasattr(stdlib, name)
    },
}
WRAPPERS = [stdlib.BoundLogger, structlog.make_filtering_bound_logger(0), stdlib.AsyncBoundLogger]


@pytest.fixture(params=WRAPPERS, ids=lambda wrapper: wrapper.__name__)
def wrapper(request):
    return request.param


@pytest.fixture(params=RENDERERS)
def logged(request, wrapper, caplog):
    """Configures structlog, and gives a function that reads the events back from the records."""
    renderer, read = RENDERERS[request.param]
    caplog.set_level(logging.DEBUG)
    structlog.configure(
        [*COMMON, renderer], wrapper_class=wrapper, logger_factory=stdlib.LoggerFactory()
    )
    yield lambda: [read(x) for x in caplog.records if x.name in ("app", "dataflow")]
    structlog.reset_defaults()


def stuck():
    return df.while_loop(lambda x: x, lambda x: x, True, name="stuck")


def message_of(event):
    return event.get("message_") or event["message"]


async def test_a_logger_gets_every_event(logged):
    async with df.Session(log=structlog.get_logger("app")) as session:
        emitted = [event async for event in session.start(stuck)]
    assert [event["event"] for event in logged()] == [event["event"] for event in emitted]
    (runaway,) = [event for event in logged() if event["event"] == "loop.runaway"]
    assert "stuck will never end" in message_of(runaway) and runaway["certainty"] == "proven"


def test_warnings_arrive_without_a_log(logged):
    with pytest.raises(df.RunawayLoopError):
        df.run(stuck)
    (runaway,) = logged()
    assert "stuck will never end" in message_of(runaway)
