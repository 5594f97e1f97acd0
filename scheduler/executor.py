"""Decides where and when the propagator's ready work runs.

Tasks run oldest iteration first, and within an iteration in program order. So memory use follows
the direct call's, and no loop can starve another. Generated loops take slices in turn, and share
the clock's ticks with the tasks. A thread keeps to its run while tasks are quick, and asks for help
before it starts a slow one: two threads on tiny ops only fight over the GIL.
"""

import threading
from collections import deque
from collections.abc import Callable
from heapq import heappop, heappush
from types import FrameType
from typing import Any

from dataflow.graph.nodes import Node
from dataflow.ops.stopping import Flag, Stopped, entry_point
from dataflow.scheduler.abandonment import Abandonment
from dataflow.scheduler.async_ops import AsyncOps, AsyncOutcome
from dataflow.scheduler.diagnostics import frame_and_op_at, record_progress, stall_error
from dataflow.scheduler.failures import Failures
from dataflow.scheduler.loops.slice_queue import SliceQueue
from dataflow.scheduler.loops.slices import Accelerator, RegionRunner, SlicedLoop
from dataflow.scheduler.observer.frames import stack_of
from dataflow.scheduler.observer.observer import Awaiting, GraphPosition, Observer
from dataflow.scheduler.plan import Plan
from dataflow.scheduler.state.checkpointing import Checkpointing, CheckpointSink
from dataflow.scheduler.state.replay import ReplayingPropagator
from dataflow.scheduler.steps import FramePlan
from dataflow.scheduler.telemetry.emission import logger
from dataflow.scheduler.telemetry.listeners import Listeners, OpInfo, describe_firing
from dataflow.scheduler.telemetry.sampling import RunSampler
from dataflow.scheduler.threads import arena, blas
from dataflow.scheduler.threads.home_thread import Affinity, HomeThread
from dataflow.scheduler.threads.pool import Pool
from dataflow.scheduler.threads.timeslicer import Timeslicer
from dataflow.scheduler.tiering import TieringPolicy
from dataflow.scheduler.tokens.frame_state import Firing, FrameState
from dataflow.scheduler.tokens.propagator import Propagator

_TASKS_PER_OUTCOME = 8


class Executor:
    """Executes one run. Create it on the event loop; `stop` may be called from any thread.

    `prepare` gives the plan and its arguments, and `on_finish` gets the result and the error.
    With a `checkpoint_sink`, the run comes to a safepoint now and then, to be saved.
    """

    def __init__(
        self,
        prepare: Callable[[], tuple[Plan, list[Any]]],
        on_finish: Callable[[Any, BaseException | None], None],
        pool: Pool,
        sampler: RunSampler,
        listeners: Listeners,
        regions: RegionRunner,
        checkpoint_sink: CheckpointSink | None = None,
        accelerator: Accelerator | None = None,
        abandon_after: float | None = None,
    ) -> None:
        self._prepare: Callable[[], tuple[Plan, list[Any]]] | None = prepare
        self._on_finish = on_finish
        self._pool, self._tuning, self._clock = pool, pool.tuning, pool.tuning.clock
        self._sampler, self._context = sampler, sampler.context
        self._op_listeners = listeners if listeners.want_ops else None
        self._reported: dict[Firing, OpInfo] = {}
        self._stop = Flag()
        self._observer = Observer(sampler, self._stop, self._locate)
        self.abandonment = Abandonment(self._observer, sampler.emitter, abandon_after)
        self._timeslicer = Timeslicer(
            pool,
            self._work,
            self._finish,
            self._stop,
            self._observer.attend,
            sampler.context.variables,
        )
        self._async = AsyncOps(self._context, self._stop, self._async_done)
        self.home = HomeThread(self._observer.attend)
        self._tiering = TieringPolicy(sampler, pool)
        self._lock = threading.Lock()
        """Guards the propagator, the tiering policy and the ready tasks, for the pool's threads."""
        self._ready: list[tuple[int, Firing]] = []
        self._loops = SliceQueue()
        self._last_slice_tick = 0
        self._outcomes: deque[AsyncOutcome] = deque()
        self._pauses: dict[int, Flag] = {}
        """The pause flags of the generated loops that are running, by thread."""
        self._running: dict[Firing, int] = {}
        """The thread of each task that is running."""
        self.failures = Failures()
        self._checkpointing = checkpoint_sink and Checkpointing(
            checkpoint_sink, pool.tuning, self._loops
        )
        self._regions, self._accelerator = regions, accelerator
        self.safepoint = self._checkpointing.safepoint if self._checkpointing else None
        self._awaited: dict[Firing, None] = {}
        self._ticks = 0
        self._has_begun = self._has_progressed = False
        self._plan: Plan
        self._propagator: Propagator

    def start(self) -> None:
        self._pool.add_ticker(self._tick)
        self._timeslicer.recruit()

    def stop(self, error: BaseException) -> None:
        if self._timeslicer.halt(error):
            self._pause_slices()
            self._observer.interrupt()
            self._async.cancel()
            self._timeslicer.finish_if_over()

    def in_flight(self) -> dict[FramePlan, Node]:
        """For each frame that is waiting for a kernel right now, one such op."""
        firings = [*list(self._running), *self._async.in_flight()]
        ops = {firing.iteration.frame.plan: firing.step.node for firing in reversed(firings)}
        generated = (frame_and_op_at(stack_of(thread).entry) for thread in list(self._pauses))
        return ops | {plan: node for plan, node in generated if plan and node}

    def _locate(self, thread: int, entry: FrameType | None) -> GraphPosition:
        """Where a thread is in the graph, given the frame of ours that called its present code."""
        plan, node = frame_and_op_at(entry)
        if plan is not None:
            return GraphPosition(self._sampler.find(plan), node, "it runs inside an op")
        running = {ident: firing for firing, ident in list(self._running.items())}
        # An op with a timeout of its own has a second thread.
        firing = running.get(thread) or self._async.stepping() or next(iter(running.values()), None)
        return (
            GraphPosition(firing.iteration.frame.sampler, node or firing.step.node)
            if firing
            else GraphPosition()
        )

    # The propagator's driver.

    def ready(self, firing: Firing) -> None:
        heappush(self._ready, (firing.iteration.rank + firing.step.position, firing))

    def drained(self, frame: FrameState, state: list[Any]) -> SlicedLoop:
        assert frame.sampler is not None
        self._tiering.generating(frame)
        flags, code = (self._stop, self._tuning.pause_flag()), self._plan.code
        loop = SlicedLoop(
            frame.sampler, frame.next_number, state, *flags, code, self._regions, self._accelerator
        )
        self._loops.append((frame, loop))
        return loop

    # The pool's threads.

    def _work(self) -> bool:
        try:
            with self._observer.attend():
                if self._prepare is not None:
                    self._begin(self._prepare)
                return self._run_tasks()
        except Stopped as stopped:
            self.failures.note_interruption(stopped, None)
        except BaseException as error:
            if self.failures.is_deferred(error):
                self._async.cancel(self.failures.is_later)
                return True
            self.stop(error)
        return False

    def _begin(self, prepare: Callable[[], tuple[Plan, list[Any]]]) -> None:
        self._prepare = None
        self._plan, arguments = self._context.run_changing(prepare)
        if self._plan.has_speculative_loop:
            self.home.affinity = max(self.home.affinity, Affinity.UNKNOWN_CODE)
        self._observer.reserve(self._plan.frames)
        self.failures.plan, self._loops.gil_bound = self._plan, self._plan.profile.gil_bound
        if self._accelerator:
            self._accelerator.begin(self._plan.frames.values())
        with self._lock:
            if self._checkpointing:
                sink = self._checkpointing.sink
                self._propagator = ReplayingPropagator(
                    self._plan, self, self._tiering, sink.entered
                )
                sink.start(self._propagator, arguments)
            else:
                self._propagator = Propagator(self._plan, self, self._tiering)
                self._propagator.start(arguments)
            self._has_begun = True

    def _run_tasks(self) -> bool:
        """Returns true if it gave up its thread to other work while tasks were ready."""
        ticks, ready, done = self._ticks, self._ready, 0
        stop, lock, complete = self._stop, self._lock, self._propagator.complete
        firing, value, failures, safepoint = None, None, self.failures, self.safepoint
        timings, slow_task = self._plan.profile.seconds, self._tuning.slow_task
        has_home = self.home.affinity is not Affinity.NONE
        while not stop:
            with lock:
                if firing is not None:  # One hold of the lock ends a task and picks the next.
                    firing.iteration.frame.work += timings[firing.step.position] or 0.0
                    complete(firing, value)
                    firing = value = None
                # One outcome at a time, so that what it unblocks starts before the next is read.
                while self._outcomes and not (ready and done % _TASKS_PER_OUTCOME):
                    self._take_outcome()
                    done = 1
                if self._tiering.has_news:
                    self._tiering.claim_cores()
                if self._checkpointing and not self._may_go_on(self._checkpointing):
                    return False
                if not (ready or self._loops):
                    return False
                if ticks != self._ticks:
                    if self._pool.has_waiting:
                        return True
                    ticks = self._ticks
                is_slice_due = self._loops and not (ready and ticks == self._last_slice_tick)
                loop = self._loops.take() if is_slice_due else None
                if not loop:
                    if not ready:
                        return False
                    firing = heappop(ready)[1]
                if safepoint:
                    safepoint.busy.add(threading.get_ident())
            done += 1
            self._has_progressed = True
            if loop:
                if self.home.serves(loop[0].plan.runs_unknown_code):
                    self.home.call(self._run_slice, *loop)
                else:
                    self._run_slice(*loop)
                loop = None
            elif firing is None or (failures.first and failures.is_later(firing)):
                firing = None
            elif firing.step.role == "Await":
                self._before_op(firing)
                self._awaited[firing] = None
                self._timeslicer.count_awaiting(1)
                self._async.start(firing)
                if failures.first:  # It may have come since this op was found to be wanted.
                    self._async.cancel(failures.is_later)
                firing = None
            else:
                seconds = timings[firing.step.position]
                is_slow = seconds is None or seconds > slow_task
                run = self._run_slow_firing if is_slow else self._run_firing
                is_unknown, context = firing.step.runs_unknown_code, self._context
                enter = context.run_changing if is_unknown else context.run_reading
                if has_home and self.home.serves(is_unknown):
                    value = self.home.call(enter, run, firing)
                else:
                    value = enter(run, firing)
        return False

    def _may_go_on(self, checkpointing: Checkpointing) -> bool:
        assert isinstance(self._propagator, ReplayingPropagator)
        while self._outcomes and checkpointing.safepoint.is_wanted:
            self._take_outcome()
        return checkpointing.may_go_on(
            self._propagator, self._ready, self._awaited, has_failed=bool(self.failures.first)
        )

    @entry_point
    def _run_firing(self, firing: Firing) -> Any:
        step = firing.step
        if self._op_listeners:
            self._before_op(firing)
        self._running[firing] = threading.get_ident()
        started = self._clock()
        try:
            if step.function:
                value = step.function(*firing.inputs)
            elif step.region:
                (value,) = self._regions.run_region(step.region, None, firing.inputs, self._stop)
            else:
                (value,) = self._plan.code.chain(step)(firing.inputs, self._stop)
        except Exception as error:
            self.failures.add(error, step.node, firing.iteration)
            raise
        except Stopped as stopped:
            self.failures.note_interruption(stopped, step.node)
            raise
        finally:
            del self._running[firing]
        self._plan.profile.seconds[step.position] = self._clock() - started
        if self._op_listeners:
            self._after_op(firing, value)
        firing.inputs.clear()
        return value

    def _run_slow_firing(self, firing: Firing) -> Any:
        """A kernel that is known to be heavy claims a core, unless its frame already has one."""
        seconds = self._plan.profile.seconds[firing.step.position] or 0
        is_heavy = seconds > self._tuning.heavy_task
        claims = is_heavy and not self._tiering.is_computing(firing.iteration.frame)
        if claims:
            self._count_heavy_task(firing, seconds, 1)
        self._share_work()
        self._settle_in()
        try:
            return self._run_firing(firing)
        finally:
            if claims:
                self._count_heavy_task(firing, seconds, -1)

    def _settle_in(self) -> None:
        """Ready this thread for heavy work. The caller's own is left as it is."""
        if self.home.is_on_callers_thread:
            return
        blas.adopt()
        if self._ticks:
            arena.make_room()

    def _count_heavy_task(self, firing: Firing, seconds: float, change: int) -> None:
        with self._lock:
            self._tiering.count_heavy_task(firing.step, seconds, change)

    def _share_work(self) -> None:
        if self._pool.size > 1 and (
            self._has_work_to_share() or self._loops.can_start() or self._outcomes
        ):
            self._timeslicer.recruit(yielded=True)

    def _has_work_to_share(self) -> bool:
        """Beside a product that has all the cores, a library's other calls could only slow it."""
        if not self._tiering.is_saturated:
            return bool(self._ready)
        return not all(firing.step.only_computes for _, firing in list(self._ready))

    def _run_slice(self, frame: FrameState, loop: SlicedLoop) -> None:
        if self.failures.first and self.failures.is_later(frame):
            self._loops.release(loop)
            return
        self._share_work()
        self._settle_in()
        loop.pause.clear()
        loop.code_with_regions = self._plan.code_with_regions
        loop.call_seconds = self._plan.profile.call_seconds.get(frame.plan, 0.0)
        self._pauses[threading.get_ident()] = loop.pause
        started, context = self._clock(), self._context
        run = context.run_changing if frame.plan.runs_unknown_code else context.run_reading
        try:
            # A stop that came before the pause flag was listed has not raised it.
            variables = None if self._stop else run(loop.run_slice)
        except BaseException as error:
            record_progress(error)
            if isinstance(error, Exception):
                assert frame.plan.fusion is not None and frame.parent is not None
                self.failures.add(error, frame.plan.fusion.node, frame.parent, frame)
            raise
        finally:
            del self._pauses[threading.get_ident()]
            self._loops.release(loop)
        if self._stop:
            assert frame.plan.fusion is not None
            self.failures.note_pause(frame.plan.fusion.node)
            return
        seconds = self._clock() - started
        with self._lock:
            self._tiering.sliced(frame, loop, seconds, self._plan.profile)
            self._last_slice_tick = self._ticks
            if variables is not None:
                self._propagator.leave(frame, variables)
            elif loop.is_handing_over:
                self._tiering.handed_over(frame, loop.top.iteration)
                self._propagator.resume(frame, loop.top.iteration, loop.top.saved)
                loop.top.saved.clear()
            else:
                self._loops.append((frame, loop))

    def _take_outcome(self) -> None:
        firing, value, _ = self._outcomes.popleft()
        del self._awaited[firing]
        self._after_op(firing, value)
        firing.inputs.clear()
        self._propagator.complete(firing, value)

    def _before_op(self, firing: Firing) -> None:
        if self._op_listeners and firing.step.role != "LoopCond":
            op = self._reported[firing] = describe_firing(self._sampler.emitter.run_id, firing)
            self._op_listeners.call("before_op", op)

    def _after_op(self, firing: Firing, value: Any) -> None:
        if self._op_listeners and (op := self._reported.pop(firing, None)):
            self._op_listeners.call("after_op", op, value)

    # The event loop and the clock.

    def _async_done(self, outcome: AsyncOutcome) -> None:
        firing, _, error = outcome
        if error is None:
            self._outcomes.append(outcome)
            self._timeslicer.recruit()
        elif not (self._stop or (self.failures.first and self.failures.is_later(firing))):
            self.failures.add(error, firing.step.node, firing.iteration)
            if self.failures.is_deferred(error):
                self._async.cancel(self.failures.is_later)
            else:
                self.stop(error)
        self._timeslicer.count_awaiting(-1)
        self._timeslicer.finish_if_over()

    def _tick(self) -> bool:
        self._ticks += 1
        has_progressed, self._has_progressed = self._has_progressed, False
        if not has_progressed:
            self._share_work()  # A task that used to be quick is taking its time.
        if self.safepoint and self._has_begun and self.safepoint.tick():
            self._timeslicer.recruit(yielded=True)
        self._observer.tick(
            [
                Awaiting(
                    coroutine, GraphPosition(firing.iteration.frame.sampler, firing.step.node), busy
                )
                for firing, coroutine, busy in self._async.take_busy()
            ]
        )
        self._sampler.tick(self.in_flight)
        self._pause_slices()
        if self._stop and self.abandonment.is_due():
            self._timeslicer.abandon()
        return not (has_progressed or self.safepoint) and self._observer.is_steady

    def _pause_slices(self) -> None:
        for pause in list(self._pauses.values()):
            pause.set()

    def _finish(self) -> None:
        self._pool.remove_ticker(self._tick)
        self._observer.close(has_failed=bool(self._timeslicer.error or self.failures.error))
        self.home.close(wait=not self._observer.is_abandoned)
        self._tiering.release_cores()
        self._ready.clear()
        self._loops.clear()
        self._reported.clear()
        self._outcomes.clear()
        self._awaited.clear()
        self._regions.release()
        result, error = None, self._timeslicer.error or self.failures.error
        if error is not None:
            try:
                self.failures.retrace(error)
            except Exception:  # The run must end all the same.
                logger.exception("An error could not be given your chain of calls.")
        self.failures.clear()
        if error is None:
            try:
                result = self._result()
            except Exception as problem:
                error = problem
        on_finish = self._on_finish
        # The run's values must not wait for the cycle collector.
        vars(self).pop("_propagator", None)
        self._prepare, self._timeslicer.error = None, None
        del self._on_finish
        on_finish(result, error)

    def _result(self) -> Any:
        propagator = self._propagator
        if not propagator.is_done:
            raise stall_error(propagator.root.live[0])
        results, propagator.results = propagator.results, []
        return self._plan.signature.finish(results)
