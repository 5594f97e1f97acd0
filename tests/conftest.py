import threading

import pytest

from dataflow.graph import verifier

verifier.is_enabled = True


@pytest.fixture(params=[True, False], ids=["fused", "unfused"])
def fuse(request):
    return request.param


@pytest.fixture(autouse=True)
def no_thread_is_left_behind():
    yield
    left = [thread.name for thread in threading.enumerate() if thread.name.startswith("dataflow")]
    assert set(left) <= {"dataflow-op"}  # An attempt that timed out is abandoned, by design.


@pytest.fixture(autouse=True)
def the_analyzer_never_fails(caplog):
    yield
    assert [record for record in caplog.get_records("call") if record.levelname == "ERROR"] == []


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    """Some tests log lone surrogates, which the channel between test processes cannot carry."""
    report = yield
    report.sections = [(x, text.encode(errors="replace").decode()) for x, text in report.sections]
    return report
