"""An interrupt stops a step's work in order, wherever in the step's thread it lands."""

import _thread
import signal
import time
import uuid

import dagster as dg
import pytest

from meltano_dagster.orchestration.execution.step import Step
from meltano_dagster.project.project import MeltanoProject
from meltano_dagster.runtime.workspace import Workspace


@pytest.fixture
def interruptible():
    """A shell has the commands that it starts in the background ignore SIGINT."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


def test_an_interrupt_that_wakes_no_wait_still_stops_the_work(project, interruptible):
    reasons = []

    def work(run):
        time.sleep(0.02)  # Let the step's thread go to sleep.
        _thread.interrupt_main()  # Unlike a signal, this is handled only once that wait has ended.
        try:
            run.cancellation.sleep(60)
        finally:
            reasons.append(run.cancellation.reason)

    workspace = Workspace(MeltanoProject(project.save().root))
    step = Step(dg.build_op_context(), workspace, uuid.uuid4(), [], None)
    with pytest.raises(KeyboardInterrupt):
        list(step.run(work))
    assert reasons == ["Dagster"]
