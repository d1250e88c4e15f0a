"""The buffers that kernels hide, against sizes worked out by hand."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from helpers import memory
from helpers.memory.events import CONVOLUTION_WORKSPACE, Event
from helpers.memory.prediction import repeat_last_step

MiB = 2**20


def buffers(model, x, op, gpu="H100", loss=lambda model, x: model(x).relu().sum()):
    events = memory.predict(model, x, loss=loss, gpu=gpu).events
    return [event.nbytes for event in events if event.op == op and event.step == 2]


def images(channels=64, **options):
    return torch.empty(16, channels, 32, 32, requires_grad=True, **options)


def test_cudnn_transposes_three_tensors_unless_it_need_not():
    conv, tensor = nn.Conv2d(64, 64, 3, padding=1), 16 * 64 * 32 * 32 * 4
    transposes, filters = 2 * tensor + conv.weight.nbytes, 64 * 64 * 16 * 4
    assert buffers(conv, images(), CONVOLUTION_WORKSPACE) == [transposes] * 3
    assert buffers(conv, images(), CONVOLUTION_WORKSPACE, "T4") == [filters, filters, transposes]
    for model, x in (
        (conv, images(memory_format=torch.channels_last)),
        (nn.Conv2d(64, 128, 1), images()),
        (nn.Conv2d(64, 64, 3, groups=64), images()),
    ):
        assert buffers(model, x, CONVOLUTION_WORKSPACE) == []


def test_a_workspace_that_has_no_room_is_no_error():
    conv, x = nn.Conv2d(64, 64, 5, padding=2), torch.empty(256, 64, 32, 32, device="meta")
    options = {"loss": lambda model, x: model(x).sum()}
    roomy = memory.predict(conv, x, gpu="H100", **options)
    tight = memory.predict(conv, x, gpu=memory.GPU("small", 160 * MiB, context=0), **options)
    assert roomy.peak_allocated > 256 * MiB and "no room" not in repr(roomy)
    assert tight.fits and "no room" in repr(tight)


def test_buffers_inside_pytorchs_own_kernels():
    model, x = nn.Linear(256, 256), torch.empty(1024, 256)

    def inside(op, function):
        return buffers(model, x, f"inside {op}", loss=lambda model, x: function(model(x)).sum())

    assert inside("_softmax_backward_data", lambda y: y.softmax(1)) == [MiB]
    assert inside("mse_loss", lambda y: F.mse_loss(y, y.detach())) == [MiB]
    assert inside("native_layer_norm", lambda y: F.layer_norm(y.T, [1024])) == [MiB]
    assert inside("native_layer_norm", lambda y: F.layer_norm(y, [256])) == []
    assert inside("mm", lambda y: y) == [MiB]  # The gradient of a sum is one value, expanded.


def test_many_ids_are_summed_in_groups():
    table = nn.Embedding(100, 64)
    few, many = (torch.zeros(count, dtype=torch.long) for count in (3072, 4000))
    assert buffers(table, few, "inside embedding_dense_backward") == []
    assert buffers(table, many, "inside embedding_dense_backward") == [(400 + 100) * 64 * 4]


@pytest.mark.parametrize(("released", "left"), [(True, 8), (False, 4 * 8)])
def test_a_repeated_step_releases_what_the_step_before_it_kept(released, left):
    events = [Event(0, 8, "activations", "forward", "mm", 1)]
    events.append(Event(1, 8, "activations", "forward", "mm", 2))
    if released:
        events.append(Event(0, -8, "activations", "forward", "", 2))
    repeated = repeat_last_step(events, 2)
    assert sum(event.nbytes for event in repeated) == left
    made = {event.tensor for event in repeated if event.nbytes > 0}
    assert len(made) == 4 and {event.tensor for event in repeated} == made
