"""PyTorch's training loops resume bit for bit."""

import asyncio
import dataclasses
import importlib
import os
from types import SimpleNamespace

import numpy as np
import pytest
from crashing import Crash, Crashes, Recorder, all_settings
from support import events_of, first_event, named, samples_in, until

import dataflow as df
from dataflow.frontend.conversion import rules
from dataflow.scheduler.tuning import Tuning
from dataflow.storage import codec
from dataflow.storage.checkpoints import checkpointer

torch = pytest.importorskip("torch")
importlib.import_module("torch.utils.checkpoint")
nn, data, schedules = torch.nn, torch.utils.data, torch.optim.lr_scheduler


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(4, 6), nn.BatchNorm1d(6), nn.Dropout(0.3))
        self.head, self.activation = nn.Linear(6, 1), torch.tanh
        self.register_buffer("calls", torch.zeros(()), persistent=False)

    def forward(self, x):
        self.calls += 1
        return self.head(self.activation(self.body(x)))[:, 0] + self.calls / 100


def parts():
    model = Network()
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.05)
    return model, optimizer, schedules.CosineAnnealingLR(optimizer, 9)


def table():
    torch.manual_seed(0)
    return torch.randn(12, 4), torch.randn(12)


def by_steps(x, y, model, optimizer, schedule):
    group, losses = optimizer.param_groups[0], []
    for step in range(16):
        rows = torch.randperm(len(x))[:6]
        loss = nn.functional.mse_loss(model(x[rows]), y[rows])
        loss.backward()
        if step % 3 == 2:  # The gradients of several steps add up.
            group["weight_decay"] *= 1.5
            optimizer.step()
            optimizer.zero_grad()
            schedule.step()
        model.train(step % 5 != 3)
        losses.append(loss.item())
    return model.state_dict(), losses, loss


def by_epochs(x, y, model, optimizer, schedule):
    loader = data.DataLoader(data.TensorDataset(x, y), batch_size=4, shuffle=True)
    criterion, losses = nn.MSELoss(), []
    for _ in range(6):
        for inputs, targets in loader:
            optimizer.zero_grad()
            hidden = model(inputs)
            for _ in range(3):
                hidden = hidden.tanh() + 0.1
            loss = criterion(hidden, targets)
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
        schedule.step()
    return model.state_dict(), losses, loss


def from_scratch(x, y):
    torch.manual_seed(1)
    return by_steps(x, y, *parts())


def with_its_own_schedule(x, y, model, optimizer):
    return by_epochs(x, y, model, optimizer, schedules.StepLR(optimizer, 2))


def bare():
    model = Network()
    return model, torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)


@pytest.mark.parametrize("drains", [False, True])
@pytest.mark.parametrize(
    ("function", "more"),
    [(by_steps, parts), (by_epochs, parts), (from_scratch, tuple), (with_its_own_schedule, bare)],
)
def test_training_resumes_to_the_same_weights(function, more, drains, tmp_path):
    def arguments():
        return *table(), *more()

    expected, state = function(*arguments()), torch.get_rng_state()
    crashes = Crashes(drains=drains, growth=2)
    weights, losses, loss = crashes.through(function, arguments, tmp_path, all_settings())
    assert len(crashes.saved) > 2 and losses == expected[1] and loss.requires_grad
    assert all(torch.equal(weights[name], x) for name, x in expected[0].items())
    assert torch.equal(state, torch.get_rng_state())
    assert [x["message"] for x in crashes.events if x["event"] == "checkpoint.warning"] == []


def test_a_sample_shows_a_modules_weights_and_not_its_hooks(tmp_path):
    events = events_of(tmp_path, by_steps, *table(), *parts())
    shown = samples_in(events)[1]["variables"]
    assert shown["model.head.weight"]["shape"] == [1, 6] and not [x for x in shown if "._" in x]


def test_the_same_objects_may_be_given_again(tmp_path):
    arguments = *table(), *parts()
    losses = Crashes().through(by_steps, lambda: arguments, tmp_path)[1]
    assert losses == by_steps(*table(), *parts())[1]


def test_a_resume_after_an_edit_keeps_the_training_state(tmp_path):
    def train(model, optimizer, x, steps):
        for _ in range(steps):
            optimizer.zero_grad()
            model(x).square().mean().backward()
            optimizer.step()
        return model.head.weight

    def arguments():
        return table()[0], *parts()[:2]

    x, model, optimizer = arguments()
    with pytest.raises(Crash):
        Crashes(steps=60, drains=True).once(train, model, optimizer, x, 50, checkpoint=tmp_path)
    x, model, optimizer = arguments()
    found = df.run(train, model, optimizer, x, 60, checkpoint=tmp_path, allow_changes=True)
    x, model, optimizer = arguments()
    assert torch.equal(found, train(model, optimizer, x, 60))


def test_a_modules_own_state_methods_are_used(tmp_path, monkeypatch):
    class Counter(nn.Module):
        def forward(self):
            os.environ["COUNTED"] += "x"

        def get_extra_state(self):
            return os.environ["COUNTED"]

        def set_extra_state(self, state):
            os.environ["COUNTED"] = state

    def count(counter):
        for _ in range(40):
            counter()

    def arguments():
        monkeypatch.setenv("COUNTED", "")
        return [Counter()]

    crashes = Crashes()
    crashes.through(count, arguments, tmp_path)
    assert crashes.saved and os.environ["COUNTED"] == "x" * 40


def test_generators_and_memory_shared_with_numpy_resume(tmp_path):
    def walk(generator, given):
        own, array = torch.Generator().manual_seed(1), np.zeros(3, np.float32)
        borrowed, lender, tail = torch.from_numpy(array), torch.zeros(3), torch.from_numpy(given)
        lent = lender.numpy()[1:]
        for _ in range(30):
            borrowed += torch.randn(3, generator=generator)
            lent += array[1:]
            lender.add_(torch.rand(3, generator=own))
            tail += lender.max(0).values
        return array.tolist(), lender.tolist(), lent.tolist(), given.tolist()

    def arguments():
        return torch.Generator().manual_seed(0), np.zeros(2, np.float32)

    assert Crashes().through(walk, arguments, tmp_path, all_settings()) == walk(*arguments())


def test_an_array_that_a_tensor_has_lent_is_stored_as_numpys():
    for medium in (codec.Medium.GRAPH, codec.Medium.JOB):
        encoder = codec.Encoder(medium=medium)
        encoder.add(torch.ones(2).numpy())
        assert {row[0] for row in encoder.finish()[0]} == {"array", "dtype"}
    tensor = torch.ones(2)
    tensor, array = codec.loads(codec.dumps([tensor, tensor.numpy()]))
    tensor += 1
    assert array.tolist() == [2, 2]


def test_a_view_of_such_an_array_that_is_given_stays_one(tmp_path):
    @df.function
    def fill(holder):
        tail = holder.array[1:]
        for _ in range(40):
            tail += 1
        return holder.array.tolist()

    resumes(fill, lambda: [SimpleNamespace(array=torch.zeros(9)[2:5].numpy())], tmp_path)


def test_a_sparse_matrix_may_be_given(tmp_path):
    def power(a, x):
        a = a * 1
        for _ in range(40):
            x = a @ x / 2
        return x.tolist()

    def arguments():
        return torch.tensor([[1.0, 1], [1, 0]]).to_sparse(), torch.ones(2)

    assert Crashes().through(power, arguments, tmp_path) == power(*arguments())


def test_a_live_graph_is_refused(tmp_path, fuse):
    def unrolled(w):
        x = w * 1
        for _ in range(10**6):
            x = x * w
        return x

    with pytest.raises(df.CheckpointError, match=r"x .*live autograd graph.*detach") as caught:
        Crashes().once(unrolled, torch.ones(1, requires_grad=True), checkpoint=tmp_path, fuse=fuse)
    assert caught.value.cause == "unsavable"


async def test_a_checkpoint_that_waits_long_says_why(tmp_path, fuse):
    def one_endless_epoch(w):
        for _ in range(1):
            y = w * w
            for _ in range(10**12):
                y = y.detach() * w

    tuning = Tuning(checkpoint_interval=0.01, longest_postponement=0.01)
    async with df.Session(fuse=fuse, _tuning=tuning) as session:
        run = session.start(one_endless_epoch, *leaf(), checkpoint=tmp_path)
        message = (await first_event(run, "checkpoint.warning"))["message"]
    assert "waits for the outermost loop" in message and "live autograd graph" in message


def test_a_stored_value_keeps_its_part_in_autograd():
    w = nn.Parameter(torch.ones(2, dtype=torch.bfloat16))
    loss = (w * w).sum()
    with pytest.raises(df.FormatError, match="live autograd graph"):
        codec.dumps(loss)
    loss.backward()
    w, loss, conjugate = codec.loads(codec.dumps([w, loss, torch.tensor(1j).conj()]))
    assert type(w) is nn.Parameter and w.requires_grad and w.grad.tolist() == [2, 2]
    assert (loss.item(), loss.requires_grad, conjugate.item()) == (2, True, -1j)
    with pytest.raises(RuntimeError, match="a second time"):
        codec.loads(codec.dumps(loss)).backward()


def test_a_tensor_outside_its_storage_is_a_damaged_file():
    encoder = codec.Encoder(medium=codec.Medium.JOB)
    encoder.add(torch.ones(2))
    rows, arrays = encoder.finish()
    rows[-1][-3] = 10**6
    with pytest.raises(RuntimeError, match="out of bounds"):
        codec.Decoder(rows, arrays, medium=codec.Medium.JOB)


def test_jax_keeps_weak_types_keys_and_wide_floats():
    jax = pytest.importorskip("jax")
    with jax.enable_x64(True):
        third = jax.numpy.ones(1) / 3
    given = [jax.numpy.asarray(1.0), jax.random.key(3), third]
    weak, key, wide = codec.loads(codec.dumps(given))
    assert weak.weak_type and key == given[1] and np.asarray(wide)[0] == 1 / 3


def scaled(x, factor):
    for _ in range(3):
        x = x * factor
    return x.detach()


def test_a_job_takes_and_gives_tensors(tmp_path):
    async def work():
        async with df.JobQueue(tmp_path / "jobs.db") as queue:
            job = await queue.submit(f"{__file__}:scaled", torch.ones(2, dtype=torch.bfloat16), 2)
            await queue.work(until_empty=True)
            return await queue.result(job)

    result = asyncio.run(work())
    assert (result.dtype, result.tolist()) == (torch.bfloat16, [8, 8])


def test_a_checkpoint_from_before_tensors_were_known_keeps_its_graph(tmp_path, monkeypatch):
    @df.function
    def mixed(x, w):
        for _ in range(60):
            x = x / 2 + torch.tanh(torch.sum(w * x)).item()
        return x

    older = dataclasses.replace(rules.ALL, tensors=False)
    with rules.using(older):
        kinds = {node.op.kind for node in df.trace(mixed, 1.0, torch.ones(2)).nodes}
    assert "call.tanh" in kinds
    with monkeypatch.context() as patch, pytest.raises(Crash):
        patch.setattr(checkpointer, "ALL", older)
        Crashes().once(mixed, 1.0, torch.ones(2), checkpoint=tmp_path)
    recorder = Recorder()
    found = df.run(mixed, 1.0, torch.ones(2), checkpoint=tmp_path, log=recorder)
    assert named(recorder.events, "checkpoint.resumed") and found == mixed(1.0, torch.ones(2))


def resumes(function, arguments, folder):
    """The direct call comes first, so that no slow import or compilation is warned of."""
    expected, crashes = function(*arguments()), Crashes()
    assert crashes.through(function, arguments, folder, all_settings()) == expected
    assert crashes.saved and not named(crashes.events, "checkpoint.warning")


def leaf():
    return [torch.ones(2, requires_grad=True)]


def test_a_checkpoint_does_not_recompute_what_autograd_has_dropped(tmp_path):
    def recomputing(norm, x):
        for _ in range(8):
            y = torch.utils.checkpoint.checkpoint(norm, x, use_reentrant=False)
            for _ in range(9):
                y = y + 1
            y.sum().backward()
        return norm.num_batches_tracked.item()

    resumes(recomputing, lambda: (nn.BatchNorm1d(4), table()[0]), tmp_path)


def test_a_restored_view_passes_gradients_to_its_base(tmp_path):
    def through_views(w):
        for _ in range(8):
            whole = torch.zeros(4)
            head = whole[:2]
            for _ in range(9):
                head += 1
            head.mul_(w)
            (whole.sum() + w.sum()).backward()
        return w.grad.tolist()

    resumes(through_views, leaf, tmp_path)


def test_the_leaves_behind_an_argument_are_put_back(tmp_path):
    def accumulate(y):
        for step in range(40):
            (y * step).sum().backward(retain_graph=True)
        return y.grad_fn.next_functions[0][0].variable.grad.tolist()

    resumes(accumulate, lambda: [leaf()[0] * 2], tmp_path)


def test_flags_and_the_default_dtype_resume(tmp_path, request):
    request.addfinalizer(lambda: torch.set_default_dtype(torch.float32))

    def flagged(w):
        y = w * w
        y.retain_grad()
        y.sum().backward()
        with torch.inference_mode():
            z = w * 2
        torch.set_default_dtype(torch.float64)
        for _ in range(40):
            third = torch.ones(()) / 3
        return y.grad.tolist(), z.is_inference(), third.item()

    resumes(flagged, lambda: torch.set_default_dtype(torch.float32) or leaf(), tmp_path)


def test_a_new_hook_does_not_take_a_restored_ones_key(tmp_path, monkeypatch):
    def hooked(layer):
        for step in range(40):
            if step in (0, 39):
                layer.register_forward_hook(lambda module, inputs, output: output + 1)
        return layer(torch.zeros(1)).item()

    def as_in_a_new_process():
        monkeypatch.setattr(torch.utils.hooks.RemovableHandle, "next_id", 0)
        return [nn.Identity()]

    resumes(hooked, as_in_a_new_process, tmp_path)


def test_a_compiled_module_and_a_scaler_resume(tmp_path):
    def scaled_steps(model, x):
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        scaler = torch.amp.GradScaler("cpu", growth_interval=3)
        for _ in range(20):
            optimizer.zero_grad()
            scaler.scale(model(x).square().mean()).backward()
            scaler.step(optimizer)
            scaler.update()
        return scaler.get_scale(), model.weight.tolist()

    def arguments():
        return [table()[0], torch.compile(nn.Linear(4, 1), backend="eager")][::-1]

    resumes(scaled_steps, arguments, tmp_path)


async def test_two_runs_that_share_the_global_generator_are_told(tmp_path, caplog):
    def draw():
        while torch.rand(()) < 2:
            pass

    async with df.Session() as session:
        for name in ("first", "second"):
            assert "global generator" not in caplog.text
            run = session.start(draw, checkpoint=tmp_path / name)
            await until(run, lambda event: event.get("iteration"))
            while not await run.save():
                pass
    assert "global generator" in caplog.text
