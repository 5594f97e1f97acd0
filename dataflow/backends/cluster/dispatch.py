"""Decides which parts of one run go to the cluster, and sees each of them through."""

import asyncio
from functools import partial
from typing import Any

import numpy as np

from dataflow import events
from dataflow.backends.cluster import parts
from dataflow.backends.cluster.captures import Unshippable
from dataflow.backends.cluster.connection import Connection, in_pool, to_the_end
from dataflow.backends.cluster.hosting import Hosted
from dataflow.backends.cluster.inventory import check_ops, containers_in
from dataflow.backends.cluster.mirror import Mirror
from dataflow.backends.cluster.parts import GraphPart
from dataflow.backends.cluster.payloads import TaskPayload
from dataflow.backends.cluster.relay import Relay
from dataflow.backends.cluster.remote_task import RemoteTask
from dataflow.backends.cluster.worker_task import TaskSettings
from dataflow.graph.nodes import Graph, Node
from dataflow.runtime.execution import RemoteContext, Request
from dataflow.scheduler.plan import Plan
from dataflow.scheduler.remote_backend import RelayedError

PartOutcome = tuple[Any, BaseException | None]


class RemoteTraceback(Exception):
    """The cause of an error that was raised on a worker. It says where."""


class Dispatch:
    """A run's `RemoteBackend`.

    Independent frames go one by one, so that they get a worker each. Otherwise, or if it has
    checkpoints, the run goes as a whole. If it cannot, those of its frames go that can.
    """

    def __init__(self, connection: Connection, run: RemoteContext) -> None:
        self._connection, self._run, self._services = connection, run, run.services
        self._mirror = None if run.checkpoint is None else Mirror(run.checkpoint)
        self._payload: TaskPayload | None = None
        self._is_whole = False
        self._callers: set[int] = set()
        self._remote_tasks: list[RemoteTask] = []
        self._hosted: list[Hosted] = []
        self._plan: Plan

    def divide(self, plan: Plan, values: list[Any]) -> Plan:
        self._plan, graph, fuse = plan, plan.graph, self._services.fuse
        if self._services.listeners.want_ops:
            self._say_why(None, Unshippable("a listener here wants to see each op"))
            return plan
        if plan.signature.written_in_place:
            self._say_why(None, Unshippable("it writes into its caller's arrays"))
            return plan
        for setting in self._run.sampler.context.settings:
            self._say_why(None, Unshippable(f"its thread has settings of {setting.module}"))
            return plan
        self._callers = containers_in(values)
        frames = [] if self._mirror else parts.top_frames(graph)
        if not parts.are_independent(frames):
            try:
                whole = parts.whole(graph)
                self._payload, self._is_whole = (
                    TaskPayload(whole.graph, values, self._callers),
                    True,
                )
                return Plan(parts.call_whole(graph, whole, self._run_part), fuse=fuse)
            except Unshippable as refusal:
                self._say_why(None, refusal)
        frames = [node for node in frames if self._may_go(node)]
        return Plan(parts.call_frames(graph, frames, self._run_part), fuse=fuse) if frames else plan

    @property
    def is_elsewhere(self) -> bool:
        return bool(self._remote_tasks or self._hosted)

    def ops_in_flight(self) -> list[str]:
        remote = [op for remote_task in self._remote_tasks for op in remote_task.ops]
        return remote + [op for run in self._hosted for op in run.ops_in_flight()]

    async def save_elsewhere(self) -> bool:
        holders: list[RemoteTask | Hosted] = [*self._remote_tasks, *self._hosted]
        return await holders[0].save() if holders else not self._is_whole

    def _may_go(self, frame: Node) -> bool:
        try:
            check_ops(Graph([], [frame], []).nodes)
        except Unshippable as refusal:
            self._say_why(parts.frame_name(frame), refusal)
            return False
        return True

    def _say_why(self, frame: str | None, refusal: Unshippable) -> None:
        subject = f"The frame {frame}" if frame else f"The run of {self._plan.signature.name}"
        message = f"{subject} stays in this process: {refusal}."
        self._run.emitter.emit(events.CLUSTER_LOCAL, "warning", part=frame, message=message)

    async def _run_part(self, part: GraphPart, *values: Any) -> Any:
        relay = Relay(self._run.emitter, self._plan, self._run.has_timed_out)
        try:
            result, error = await self._run_there(part, values, relay)
        except Unshippable as refusal:
            await in_pool(self._services.pool, self._say_why, part.frame, refusal)
            result, error = await self._run_here(part, values, relay)
        except Exception as failure:
            result, error = None, failure
        if error is not None:
            raise RelayedError(error)
        return result

    async def _run_there(
        self, part: GraphPart, values: tuple[Any, ...], relay: Relay
    ) -> PartOutcome:
        payload, self._payload = self._payload, None
        settings = self._settings()
        payload = payload or await in_pool(
            self._services.pool, TaskPayload, part.graph, values, self._callers
        )
        emit = partial(self._run.emitter.emit, part=part.frame)
        remote_task = RemoteTask(self._connection, self._services.pool, relay, self._mirror, emit)
        self._remote_tasks.append(remote_task)
        try:
            reply = await to_the_end(
                asyncio.create_task(remote_task.run(settings, payload.data)), remote_task.stop
            )
        finally:
            self._remote_tasks.remove(remote_task)
            self._run.info.firings.update(remote_task.firings)
            self._run.sampler.last_state |= remote_task.state
        assert reply is not None
        result, error, where = await in_pool(self._services.pool, payload.take_reply, reply)
        if error is None and self._mirror:
            await in_pool(self._services.pool, self._mirror.clear)
        elif error is not None and error.__cause__ is None:
            BaseException.__setattr__(error, "__cause__", RemoteTraceback(f"\n{where}"))
        return result, error

    async def _run_here(
        self, part: GraphPart, values: tuple[Any, ...], relay: Relay
    ) -> PartOutcome:
        checkpoint, detailed = self._run.checkpoint, self._run.sampler.detailed
        request = Request(part.graph, values, {}, None, checkpoint, self._run.allow_changes)
        run = Hosted(self._services, request, relay, detailed=detailed)
        self._hosted.append(run)
        try:
            await to_the_end(run.ended, run.cancel)
        finally:
            self._hosted.remove(run)
            self._run.info.firings.update(run.firings)
            self._run.sampler.last_state |= run.last_state
        return run.outcome

    def _settings(self) -> TaskSettings:
        services, errstate = self._services, dict(np.geterr())
        if {"call", "log"} & set(errstate.values()):
            raise Unshippable("np.errstate has a callback, which belongs to this process")
        has_checkpoints, detailed = self._mirror is not None, self._run.sampler.detailed
        options = services.pool.size, services.fuse, services.optimize, services.watch
        return TaskSettings(*options, detailed, has_checkpoints, self._run.allow_changes, errstate)
