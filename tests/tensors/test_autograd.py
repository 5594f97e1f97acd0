"""Gradients through a run, by the autograd package."""

import autograd
import autograd.numpy as anp
import numpy as np
import pytest
from crashing import Crashes
from support import events_of, samples_in

import dataflow as df


def roots(a):
    total = 0.0
    for power in range(1, 4):
        x = a
        while True:
            x, last = (x + a**power / x) / 2, x
            if anp.max(anp.abs(x - last)) < 1e-9:
                break
        total = total + anp.sum(x)
    return total


def combined(a):
    x = df.while_loop(lambda x: anp.sum(x) < 50, lambda x: x * a, a)
    return anp.sum(df.map(lambda item: item**2, x))


@pytest.mark.parametrize("function", [roots, df.function(roots), combined])
def test_the_gradient_is_that_of_the_direct_call(function, fuse):
    a = np.array([2.0, 3.0])
    found = autograd.grad(lambda a: df.run(function, a, fuse=fuse))(a)
    assert found.tobytes() == autograd.grad(function)(a).tobytes()


def test_a_gradient_may_be_taken_inside_and_around_a_run():
    def descend(w):
        for _ in range(3):
            w = w - 0.1 * autograd.grad(lambda w: w**4)(w)
        return w

    assert autograd.grad(lambda w: df.run(descend, w))(0.5) == autograd.grad(descend)(0.5)


def test_samples_show_the_values_that_are_being_differentiated(tmp_path):
    def halve(x):
        while x > 1:
            x = x / 2

    def watched(x):
        samples = samples_in(events_of(tmp_path, halve, x))
        assert [sample["comparisons"][0]["left"] for sample in samples] == [4, 2, 1]
        return x

    assert autograd.grad(watched)(4.0) == 1


def test_a_checkpoint_is_refused(tmp_path):
    def saved(a):
        return Crashes().once(roots, a, checkpoint=tmp_path)

    with pytest.raises(df.CheckpointError, match="being differentiated"):
        autograd.grad(saved)(np.array([2.0]))
