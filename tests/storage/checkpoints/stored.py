"""The program of the stored checkpoints `objects-*.zip`. An edit would orphan them."""

import collections
import dataclasses
import random
import threading

import numpy as np
import scipy.sparse

import dataflow as df


@dataclasses.dataclass
class Best:
    value: float


class Slots:
    __slots__ = ("count",)


class Guarded:
    def __init__(self, total):
        self.total, self.lock = total, threading.Lock()


class Walker:
    def __init__(self):
        self.place, self.seen, self.slots = np.zeros(2), collections.deque(maxlen=3), Slots()
        self.matrix, self.slots.count = scipy.sparse.csr_array(np.eye(2)), 0


df.register_type(Guarded, save=lambda x: x.total, restore=Guarded)
NOISE, STEPS = None, 0


@df.op
def noise():
    return NOISE.normal() + random.random()


@df.function
def walk(walker, guarded, rng, steps):
    global STEPS
    best, trail = Best(0.0), {"sums": []}
    for _ in range(steps):
        walker.place += rng.normal(size=2) + noise()
        walker.seen.append(walker.place[0])
        walker.matrix[0, 0] += 1
        walker.slots.count += 1
        guarded.total += 1
        STEPS += 1
        trail["sums"].append(walker.place.sum())
        best = Best(max(best.value, walker.place[1]))
    counts = walker.matrix[0, 0], walker.slots.count, guarded.total, STEPS
    return best.value, trail, [*walker.seen], counts


def arguments(steps=40):
    globals().update(NOISE=np.random.default_rng(1), STEPS=0)
    random.seed(2)
    return Walker(), Guarded(0), np.random.default_rng(3), steps
