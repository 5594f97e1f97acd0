"""What a checkpoint belongs to: a numbered graph, and the objects that its run is given."""

import functools
from collections.abc import Mapping
from typing import Any

from dataflow.frontend.conversion.rules import Rules
from dataflow.graph.nodes import Graph
from dataflow.passes.numbering import numbered
from dataflow.passes.optimizer import optimize
from dataflow.scheduler.codegen.regions import RegionRule
from dataflow.scheduler.plan import Plan, prepare
from dataflow.storage.checkpoints.external_state import ExternalState
from dataflow.storage.checkpoints.identity import graph_digest
from dataflow.storage.checkpoints.tracking import Change


class Program:
    """One call, as its checkpoints know it.

    Its keys are those of the `source` graph in some `form`. That is `pruned`, unless the run was
    once resumed from format 1: then it is the graph that had run, `optimized` or `unoptimized`.
    """

    def __init__(
        self,
        source: Graph,
        arguments: list[Any],
        rules: Rules,
        form: str = "pruned",
        regions: RegionRule | None = None,
    ) -> None:
        self.source, self.arguments = source.fitting(arguments), arguments
        self.rules, self.form, self.regions = rules, form, regions
        self.earlier: Mapping[Any, Change] = {}
        """What a stopped run of the same call has changed. Set it before `external` is used."""

    @functools.cached_property
    def graph(self) -> Graph:
        source = self.source
        forms: dict[str, Graph] = source.derived.setdefault(Program, {})
        if self.form == "optimized" and source.report is None:
            return numbered(optimize(source).fitting(self.arguments), is_pruned=False)
        if self.form not in forms:
            forms[self.form] = numbered(source, is_pruned=self.form == "pruned")
        return forms[self.form]

    @functools.cached_property
    def digest(self) -> str:
        return graph_digest(self.graph)

    @functools.cached_property
    def external(self) -> ExternalState:
        return ExternalState(self.graph, self.arguments, self.earlier)

    def plan(self, *, fuse: bool, optimize: bool) -> Plan:
        is_optimized = optimize and self.form == "pruned"
        return prepare(
            self.graph, self.arguments, fuse=fuse, optimize=is_optimized, regions=self.regions
        )
