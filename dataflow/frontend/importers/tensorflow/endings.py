"""Shows the termination analysis what else may end an imported loop, so that no proof is false.

The analysis follows a loop's condition through values, through control inputs from Switches, and
from a resource's readers to its writers. In TensorFlow's graphs an op may also end a loop by
raising, and any control input may decide whether a node runs. So each frame gets a resource, which
such nodes write, and which the conditions of that frame and of those around it read.
"""

from dataflow.analysis.frame_structure import Structure, is_loop_merge
from dataflow.graph.nodes import Node
from dataflow.ops.control import Enter, LoopCond, Switch


def mark_deciders(structure: Structure, fallible: set[Node]) -> None:
    gates = {value.node for node in structure.order for value in node.after}
    # Enters and loop variables are live whenever their iteration is.
    deciders = fallible | {
        node for node in gates if not (isinstance(node.op, Switch | Enter) or is_loop_merge(node))
    }
    resources = {frame: index for index, frame in enumerate(structure.root.walk()) if frame.loop}
    for frame, resource in resources.items():
        for node in deciders.intersection(frame.nodes):
            node.writes = frozenset([resource])
        for node in frame.nodes_of(LoopCond):
            node.reads = frozenset(resources[inner] for inner in frame.walk())
