"""Rules for the source that no linter checks."""

import ast
import graphlib
import importlib.util
import re
from collections import Counter

import grimp
from support import ROOT

from dataflow.scheduler.observer import frames

TREES = {
    path: ast.parse(path.read_text())
    for folder in ("dataflow", "ops", "scheduler")
    for path in (ROOT / folder).rglob("*.py")
    if path.resolve() == path
}


def test_no_files_import_each_other_in_a_circle():
    graph = grimp.build_graph("dataflow", exclude_type_checking_imports=True, cache_dir=None)
    # A graph draws itself in a notebook, and imports what that takes only then.
    graph.remove_import(importer="dataflow.graph.nodes", imported="dataflow.views.drawing")
    imports = {name: graph.find_modules_directly_imported_by(name) for name in graph.modules}
    assert len([*graphlib.TopologicalSorter(imports).static_order()]) == len(TREES)


def test_a_type_name_has_one_meaning():
    statements = [node for tree in TREES.values() for node in tree.body]
    names = [node.name for node in statements if isinstance(node, ast.ClassDef)]
    names += [ast.unparse(node.targets[0]) for node in statements if isinstance(node, ast.Assign)]
    counts = Counter(name for name in names if re.fullmatch(r"[A-Z]\w*[a-z]\w*", name))
    assert [name for name, count in counts.items() if count > 1] == []


def test_each_public_class_says_what_it_is():
    classes = [x for tree in TREES.values() for x in tree.body if isinstance(x, ast.ClassDef)]
    assert [x.name for x in classes if x.name[0] != "_" and not ast.get_docstring(x)] == []


def test_the_modules_that_the_observer_knows_by_name_exist():
    names = [name.rstrip(".") for name in frames._OUT_OF_BOUNDS]
    assert [name for name in names if importlib.util.find_spec(name) is None] == []
