"""A process group of any size in one process. Its collectives move nothing."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest.mock import patch

import torch
import torch.distributed as dist

from helpers.emulation.stores import StoreForOneRank


@contextmanager
def pretend_process_group(world_size: int, rank: int = 0) -> Iterator[None]:
    """Inside this block, `torch.distributed` answers as that rank of a job of that size.

    A real default group is set aside, and is back afterwards. `init_process_group` would refuse
    to replace it, so this fills in the same tables by hand, with PyTorch's own fake backend.
    """
    c10d: Any = dist.distributed_c10d
    internals: Any = torch._C._distributed_c10d
    store = StoreForOneRank()
    group: Any = dist.ProcessGroup(store, rank, world_size)
    custom = dist.ProcessGroup.BackendType.CUSTOM
    group._set_default_backend(custom)
    backend = internals.FakeProcessGroup._create_internal(rank, world_size)
    group._register_backend(torch.device("cpu"), custom, backend)
    name = f"pretend-{id(group)}"
    group._set_group_name(name)
    entries = {
        "pg_map": ("fake", store),
        "pg_names": name,
        "pg_group_ranks": {index: index for index in range(world_size)},
        "pg_backend_config": "cpu:fake",
        "pg_to_tag": "",
    }
    with ExitStack() as stack:
        for table, entry in entries.items():
            stack.enter_context(patch.dict(getattr(c10d._world, table), {group: entry}))
        internals._register_process_group(name, group)  # Functional collectives look it up.
        stack.callback(internals._unregister_process_group, name)
        stack.enter_context(patch.object(c10d._world, "_default_pg", group))
        yield
