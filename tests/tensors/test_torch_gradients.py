"""Gradients through a run, and PyTorch's rules for arguments."""

import asyncio
import gc
import weakref

import pytest
from support import PATIENCE, events_of, samples_in

import dataflow as df

torch = pytest.importorskip("torch")


def settle(w, b):
    total = 0
    for scale in (0.3, 0.5, 0.7):
        x = b
        while True:
            x, last = scale * torch.tanh(w @ x) + (w @ b).sin() * (w @ b), x
            if (x - last).abs().max() < 1e-5:
                break
        total = total + x.square().sum()
    return total


def two_loops(w, b):
    return settle(w, b) + settle(w, b.flip(0)) * w.sum()


def combinators(w, b):
    x = df.while_loop(lambda x: x.norm() > 1e-2, lambda x: w @ x, b)
    _, ys = df.scan(lambda carry, row: (carry * row.sum(), carry + row), x, w)
    return df.cond(ys.sum() > 0, lambda: ys.sum(), lambda: ys.square().sum())


def in_place(w, b):
    rows = torch.zeros(3, len(b))
    for index in range(3):
        b *= 0.9
        rows[index] = w @ b.clone()
    return settle(w, rows.sum(0)) + settle(w, rows[0])


def gradients(call, function):
    """The leaves are also used before and after, so the order of all sums counts."""
    torch.manual_seed(0)
    w, b = (torch.randn(6, 6) / 8).requires_grad_(), torch.randn(6, requires_grad=True)
    loss = call(function, w, w @ b) + w.square().sum() + (w @ w).sum()
    loss.backward()
    return torch.cat([loss.detach()[None], w.grad.ravel(), b.grad])


@pytest.mark.parametrize("function", [settle, two_loops, combinators, in_place])
def test_gradients_are_the_direct_calls(function, fuse):
    found = gradients(lambda *args: df.run(*args, fuse=fuse, threads=4), function)
    assert torch.equal(found, gradients(lambda f, *args: f(*args), function))


@pytest.mark.parametrize("function", [settle, two_loops, combinators])
def test_so_they_are_in_a_session(function, fuse):
    async def run(*args):
        async with df.Session(fuse=fuse, threads=4) as session:
            return await session.run(*args)

    def gradient(call):
        torch.manual_seed(0)
        w = (torch.randn(6, 6) / 8).requires_grad_()
        return torch.autograd.grad(call(w, torch.randn(6)), w)[0]

    assert torch.equal(gradient(lambda *x: asyncio.run(run(function, *x))), gradient(function))


def test_a_leaf_that_the_run_makes_keeps_its_order_too(fuse):
    def inside(data, b):
        first, second = torch.zeros(6, 6, requires_grad=True), data.clone().requires_grad_()
        return torch.autograd.grad(two_loops(first + second, b), [first, second])

    args = torch.randn(6, 6) / 8, torch.randn(6)
    assert df.find_parallelizable_frames(df.trace(inside, *args)) == []
    assert all(map(torch.equal, df.run(inside, *args, fuse=fuse), inside(*args)))


def test_the_transformations_of_torch_func_hold():
    w, b = torch.eye(2) / 4, torch.ones(2)
    run = lambda w: df.run(settle, w, b)  # noqa: E731
    assert torch.equal(torch.func.grad(run)(w), torch.func.grad(settle)(w, b))

    async def in_session(w):
        async with df.Session() as session:
            return await session.run(settle, w, b)

    with pytest.raises(df.GraphError, match=r"torch\.func.*Use df\.run"):
        torch.func.grad(lambda w: asyncio.run(in_session(w)))(w)


def test_a_sample_adds_nothing_to_the_graph(tmp_path):
    def halve(x):
        while x.abs().max() > 1e-3:
            x = x * x / 2
        return x

    def saved_by(call):
        saved = []
        with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
            call(torch.ones(9000, requires_grad=True))
        return len(saved)

    assert saved_by(lambda x: events_of(tmp_path, halve, x)) == saved_by(halve)
    samples = samples_in(events_of(tmp_path, halve, torch.ones(9, requires_grad=True)))
    assert samples[1]["variables"]["x"]["max"] == 0.5


def test_an_errors_state_keeps_no_graph_alive():
    graphs = []

    class Marked(torch.autograd.Function):
        @staticmethod
        def forward(context, x):
            graphs.append(weakref.ref(context))
            return x + 1

    def climb(w):
        x = w * 1
        while x >= 0:
            x = Marked.apply(x.detach() + w)

    with pytest.raises(TimeoutError) as caught:
        df.run(climb, torch.zeros((), requires_grad=True), timeout=0.5)
    state = caught.value.state
    del caught
    gc.collect()
    assert state["climb"]["x"] > 0 and state["climb"]["x"].grad_fn is None
    assert graphs and not any(graph() for graph in graphs)


def test_nor_does_that_of_an_observed_loop():
    def climb(w):
        with torch.enable_grad():
            x = w * 1
            while x >= 0:
                x = x.detach() + w + 1

    with pytest.raises(TimeoutError) as caught:
        df.run(climb, torch.zeros((), requires_grad=True), timeout=1)
    assert caught.value.state["climb"]["x"].grad_fn is None


def test_a_loop_that_autograd_records_is_proven():
    def flip(x):
        while x.sum() > 0:
            x = x.flip(0)

    with pytest.raises(df.RunawayLoopError, match=r"(?s)will never end.*every 2"):
        df.run(flip, torch.tensor([1.0, 2.0], requires_grad=True), timeout=PATIENCE)


def test_watching_leaves_a_tensor_resizable(tmp_path):
    x = torch.ones(2)
    events_of(tmp_path, lambda x: df.while_loop(lambda x: x[0] > 0, lambda x: x - 1, x), x)
    assert len(x.resize_(99)) == 99


# Arguments.


def decay(weights):
    with torch.no_grad():
        for x in weights:
            x *= 0.5


def test_a_parameter_is_written_in_place():
    layer = torch.nn.Linear(1, 1).requires_grad_(False)
    before = layer.weight.clone()
    df.run(decay, [*layer.parameters()])
    assert torch.equal(layer.weight, before / 2)


def test_so_is_a_leaf_that_needs_its_gradient():
    def descend(w):
        for _ in range(2):
            w.square().sum().backward()
            with torch.no_grad():
                w -= w.grad / 4
                w.grad = None

    w = torch.ones(1, requires_grad=True)
    df.run(descend, w)
    assert w.item() == 0.25


def test_and_so_is_its_gradient():
    def restart(w, gradient):
        gradient.zero_()
        w.sum().backward()
        return gradient.item()

    w = torch.ones(1, requires_grad=True)
    (5 * w).backward()
    assert df.run(restart, w, w.grad) == 1


def test_a_copy_has_the_attributes_of_the_argument():
    x = torch.ones(1)
    x.label, x.grad = "given", torch.full((1,), 2.0)
    assert df.run(lambda x: (x.add_(x.grad).item(), x.label), x) == (3, "given")


def test_a_result_of_autograds_is_left_unchanged():
    w = torch.ones(1, requires_grad=True)
    given = w * 2
    df.run(lambda x: x.mul_(3), given).backward()
    assert (given.item(), w.grad.item()) == (2, 6)


@pytest.mark.parametrize(
    "view", [lambda x: x.flatten(), lambda x: +x, lambda x: x.float(), lambda x: x.numpy()]
)
def test_a_write_through_a_view_is_seen(view, fuse):
    def write(a, b):
        total = 0
        for _ in range(3):
            x = a @ b
            y = view(x)
            y += 1
            total = total + x
        return total

    args = torch.ones(2, 2), torch.ones(2)
    assert torch.equal(df.run(write, *args, fuse=fuse), write(*args))


def test_an_op_that_writes_into_a_tensor_keeps_its_order(fuse):
    @df.op
    def step(x):
        x += torch.ones(600, 600).sum()

    def use(x):
        x = x * 1
        step(x)
        return x + 0

    assert df.run(use, torch.zeros(()), fuse=fuse) == 360_000


def test_an_op_that_hides_its_write_is_told():
    def helper(x):
        x += 1

    hidden = df.op(lambda x: helper(x))
    with pytest.raises(df.GraphError, match="ordered=True"):
        df.run(lambda x: hidden(x), torch.zeros(()))


@pytest.mark.parametrize("views", [lambda x: (x, x[:2]), lambda x: (x[:3], x[1:3])])
def test_copied_views_pass_gradients_to_each_other(views):
    def through(whole, part, w):
        part += w
        return torch.autograd.grad(whole.sum() + w.sum(), w)[0].tolist()

    given, w = views(torch.zeros(4)), torch.ones(2, requires_grad=True)
    assert df.run(through, *given, w) == [2, 2] and not given[0].any()


def test_an_argument_keeps_its_tangent_and_its_retained_gradient():
    layer, forward = torch.nn.Identity(), torch.autograd.forward_ad
    with forward.dual_level():
        dual = forward.make_dual(torch.ones(1), torch.full((1,), 3.0))
        assert forward.unpack_dual(df.run(lambda x: layer(x), dual)).tangent == 3
    y = torch.ones(1, requires_grad=True) * 2
    y.retain_grad()
    df.run(lambda y: y.mul_(3).sum().backward(), y)
    assert y.grad == 1


def test_tensors_that_cannot_be_read_are_passed_over(tmp_path):
    def hold(x):
        count = 0
        while count < 3:
            count, last = count + 1, x
        return last

    freed = torch.ones(2)
    freed.untyped_storage().resize_(0)
    for x in (freed, torch.empty(2, dtype=torch.uint4), torch.empty(2, device="meta")):
        assert df.run(hold, x, log=tmp_path / "log.jsonl") is x
