"""The diagram shows what real ranks hold, and its colours follow each value."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel as DDP

from helpers import WorkerError, launch, views
from helpers.views.holdings import _origins
from helpers.workers.holdings import record_holdings, training_state


def origins(ranks, moment, column, block=0):
    return [set(found) for found in _origins(ranks, moment)[column, block]]


def test_ddp_copies_weights_and_sums_gradients_even_where_the_mean_is_a_ranks_own():
    def step():
        model, own = nn.Linear(1, 1, bias=False), 3.0 * (dist.get_rank() + 1)
        nn.init.constant_(model.weight, own)
        with record_holdings() as held:
            held.note("start", "Start", training_state(model))
            wrapped = DDP(model)
            held.note("wrap", "Wrap", training_state(model), after="broadcast", into="weights")
            model.weight.register_post_accumulate_grad_hook(
                lambda _: held.note("backward", "Backward", training_state(model))
            )
            wrapped(torch.tensor([own])).backward()
            held.note("mean", "Mean", training_state(model), after="all_reduce", into="gradients")
        return held.moments

    ranks = launch(step, world_size=3)
    assert origins(ranks, 1, "weights") == origins(ranks, 3, "gradients") == [{0}, {1}, {2}]
    assert origins(ranks, 4, "weights") == [{0}] * 3
    assert origins(ranks, 4, "gradients") == [{0, 1, 2}] * 3
    assert views.who_holds_what(ranks, 3).alt.endswith("Gradients: different (3; 6; 9).")
    assert views.who_holds_what(ranks, 4).alt.endswith(
        "all_reduce of the gradients. Weights: all equal (3; 3; 3). Gradients: all equal (6; 6; 6)."
    )
    with pytest.raises(ValueError, match="from 1 to 4"):
        views.who_holds_what(ranks, 5)


def test_a_receive_adds_the_senders_colour():
    def pass_on():
        rank, mine = dist.get_rank(), torch.tensor([10.0 ** dist.get_rank()])
        with record_holdings() as held:
            held.note("start", "Start", {"pieces": mine})
            request = dist.isend(mine, (rank + 1) % 3)
            dist.recv(incoming := torch.empty(1), (rank - 1) % 3)
            request.wait()
            held.note("add", "Add", {"pieces": mine + incoming}, after="recv", into="pieces")
        return held.moments

    assert origins(launch(pass_on, world_size=3), 2, "pieces") == [{0, 2}, {0, 1}, {1, 2}]


@pytest.mark.slow
def test_a_shard_is_drawn_at_its_place_in_the_whole_tensor():
    def shard():
        model = nn.Linear(2, 3, bias=False)
        model.weight.data = torch.arange(6.0).view(3, 2)
        fully_shard(model, mesh=init_device_mesh("cpu", (2,)))
        return training_state(model)["weights"]

    assert launch(shard) == [[0, 1, 2, 3, None, None], [None, None, None, None, 4, 5]]


def test_no_arrow_is_drawn_for_a_collective_that_was_not_made():
    def pretend():
        with record_holdings() as held:
            dist.broadcast(x := torch.ones(1), 0)
            held.note("sum", "Sum", {"x": x}, after="all_reduce", into="x")

    with pytest.raises(WorkerError, match="no new all_reduce. Its new collectives: broadcast"):
        launch(pretend)
