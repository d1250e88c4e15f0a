"""`read_oom` on messages that people have posted. The comment before each names its thread."""

import textwrap

import pytest
import torch

from helpers.memory.oom import REMEDIES, read_oom

MiB, GiB = 2**20, 2**30
# pytorch/pytorch#16417, a comment of March 2024
TODAY = (
    "torch.cuda.OutOfMemoryError: CUDA out of memory. Tried to allocate 22.00 MiB. GPU 0 has a "
    "total capacity of 23.65 GiB of which 11.06 MiB is free. Including non-PyTorch memory, this "
    "process has 23.60 GiB memory in use. Of the allocated memory 22.90 GiB is allocated by "
    "PyTorch, and 194.87 MiB is reserved by PyTorch but unallocated. If reserved but unallocated "
    "memory is large try setting PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True"
)
# microsoft/unilm#137
OLDER = (
    "CUDA out of memory. Tried to allocate 128.00 MiB (GPU 0; 11.17 GiB total capacity; 10.85 GiB "
    "already allocated; 24.81 MiB free; 10.86 GiB reserved in total by PyTorch)"
)
# erikguo/yolov3#4
OLDEST = (
    "RuntimeError: CUDA out of memory. Tried to allocate 338.00 MiB (GPU 0; 3.95 GiB total "
    "capacity; 1.62 GiB already allocated; 23.00 MiB free; 9.10 MiB cached)"
)
CAUSES = [
    ("full", TODAY),  # The cache is larger than the request, but under 1% of the GPU.
    ("full", OLDER),
    ("memory outside PyTorch", OLDEST),
    (  # OpenHelix-Team/cobra#24. In a container, the process does not recognize its own id.
        "full",
        "[rank0]: torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 158.00 MiB. GPU 0 "
        "has a total capacity of 23.69 GiB of which 115.69 MiB is free. Process 21422 has 23.57 "
        "GiB memory in use. Of the allocated memory 22.14 GiB is allocated by PyTorch, and 910.35 "
        "MiB is reserved by PyTorch but unallocated.",
    ),
    (  # OPIXray-author/OPIXray#5. The context takes 42% of this GPU, and is not blamed.
        "fragmentation",
        "CUDA out of memory. Tried to allocate 264.00 MiB (GPU 0; 2.00 GiB total capacity; 788.51 "
        "MiB already allocated; 145.93 MiB free; 1.02 GiB reserved in total by PyTorch)",
    ),
    (  # carolchenyx/MGFN.#35
        "fragmentation",
        "CUDA out of memory. Tried to allocate 1.70 GiB. GPU 0 has a total capacty of 6.00 GiB of "
        "which 0 bytes is free. Of the allocated memory 2.93 GiB is allocated by PyTorch, and "
        "2.30 GiB is reserved by PyTorch but unallocated.",
    ),
    (  # murong-xu/CADS#4. The cache is large, but the request would not fit even with all of it.
        "one large request",
        "CUDA out of memory. Tried to allocate 22.78 GiB. GPU 0 has a total capacity of 31.47 GiB "
        "of which 12.73 GiB is free. Including non-PyTorch memory, this process has 18.73 GiB "
        "memory in use. Of the allocated memory 9.08 GiB is allocated by PyTorch, and 9.35 GiB is "
        "reserved by PyTorch but unallocated.",
    ),
    (  # Kunhao-Liu/StyleGaussian#11
        "one large request",
        "CUDA out of memory. Tried to allocate 130674.91 GiB (GPU 0; 79.15 GiB total capacity; "
        "27.53 GiB already allocated; 37.61 GiB free; 28.21 GiB reserved in total by PyTorch)",
    ),
    (  # One-2-3-45/One-2-3-45#25
        "memory outside PyTorch",
        "CUDA out of memory. Tried to allocate 1.69 GiB (GPU 0; 14.56 GiB total capacity; 649.97 "
        "MiB already allocated; 1.31 GiB free; 1.01 GiB reserved in total by PyTorch)",
    ),
    (  # pytorch/pytorch#59778
        "unexplained",
        "CUDA out of memory. Tried to allocate 2.26 GiB (GPU 0; 6.00 GiB total capacity; 781.59 "
        "MiB already allocated; 3.03 GiB free; 1.24 GiB reserved in total by PyTorch)",
    ),
    (  # Made up, with every optional part of today's wording.
        "a limit",
        "CUDA out of memory. Tried to allocate 1.00 GiB. GPU 3 has a total capacity of 40.00 GiB "
        "of which 9.00 GiB is free. Process 21 has 13.00 GiB memory in use. Including non-PyTorch "
        "memory, this process has 18.00 GiB memory in use. 17.70 GiB allowed; Of the allocated "
        "memory 17.40 GiB is allocated by PyTorch, with 2.00 GiB allocated in private pools "
        "(e.g., CUDA Graphs), and 60.00 MiB is reserved by PyTorch but unallocated.",
    ),
]


@pytest.mark.parametrize(
    ("message", "mebibytes"),
    [
        (TODAY, [22, 23.65 * 1024, 11.06, 22.90 * 1024, 194.87]),
        (OLDER, [128, 11.17 * 1024, 24.81, 10.85 * 1024, 0.01 * 1024]),
        (OLDEST, [338, 3.95 * 1024, 23, 1.62 * 1024, 9.10]),
    ],
)
def test_each_wording_gives_the_same_five_figures(message, mebibytes):
    oom = read_oom(message)
    figures = [oom.request, oom.capacity, oom.free, oom.allocated, oom.cached]
    assert [n / MiB for n in figures] == pytest.approx(mebibytes)
    assert oom.free + oom.allocated + oom.cached + oom.outside == oom.capacity


@pytest.mark.parametrize(("cause", "message"), CAUSES)
def test_the_cause(cause, message):
    assert read_oom(message).cause == cause


def test_every_remedy_has_a_case():
    assert {cause for cause, _ in CAUSES} == set(REMEDIES)


@pytest.mark.parametrize(
    "pasted",
    [
        torch.OutOfMemoryError(TODAY),
        f'Traceback (most recent call last):\n  File "a.py", line 3\n    x = 4 * GiB\n{TODAY}\n',
        "\r\n".join(TODAY[start : start + 37] for start in range(0, len(TODAY), 37)),
        textwrap.indent(textwrap.fill(TODAY, 40), "[rank12]: "),
        textwrap.indent(textwrap.fill(TODAY, 40), "\x1b[31m│\x1b[0m "),
        TODAY.replace(" ", "\N{NO-BREAK SPACE}"),
        TODAY.replace("CUDA", "HIP"),
    ],
)
def test_a_message_as_people_paste_it(pasted):
    assert read_oom(pasted) == read_oom(TODAY)


def test_of_several_messages_it_reads_the_first_and_says_so():
    oom = read_oom(f"{OLDER}\n{TODAY}")
    assert (oom.request, oom.this_process) == (128 * MiB, None)
    assert "2 messages" in repr(oom)


def test_more_allocated_than_the_gpu_has():
    oom = read_oom(  # YingqianWang/iPASSR#9
        "Tried to allocate 10.73 GiB (GPU 0; 8.00 GiB total capacity; 17.20 GiB already "
        "allocated; 0 bytes free; 19.15 GiB reserved in total by PyTorch)"
    )
    assert oom.outside == 0 and "system RAM" in repr(oom)


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        ("", "Tried to allocate"),
        ("CUDA out of memory. Tried to allocate 20.00 MiB. GPU ", 'cut short.*"total capacity"'),
        (TODAY.partition(", and")[0], 'no figure for "reserved"'),
        ("RuntimeError: CUDA error: out of memory", "driver"),
        ("RuntimeError: HIP error: out of memory", "AMD GPU"),
        ("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`", "cuBLAS"),
        ("MPS backend out of memory (MPS allocated: 9 GiB). Tried to allocate 2.00 MiB", "a Mac"),
        ("CUDA out of memory. Tried to allocate more than 1EB memory.", "a size is wrong"),
        ("DefaultCPUAllocator: can't allocate memory: you tried to allocate 80 bytes.", "RAM"),
        ("Allocation on device 0 would exceed allowed memory. (out of memory)", "cudaMallocAsync"),
    ],
)
def test_what_it_cannot_read_gets_a_reason(text, reason):
    with pytest.raises(ValueError, match=reason):
        read_oom(text)


def test_the_last_free_bytes_and_the_contexts_of_other_ranks():
    others = "".join(f"Process {pid} has 540.00 MiB memory in use. " for pid in range(7))
    oom = read_oom(
        "CUDA out of memory. Tried to allocate 2.00 MiB. GPU 0 has a total capacity of 79.19 GiB "
        f"of which 2.06 MiB is free. Process 9 has 75.46 GiB memory in use. {others}Of the "
        "allocated memory 73.58 GiB is allocated by PyTorch, and 1.02 GiB is reserved by PyTorch"
    )
    assert oom.cause == "full" and "7 other processes hold about 540 MiB" in oom.remedy
    assert "other processes hold" not in read_oom(TODAY).remedy


ON_8_GIB = (
    "Tried to allocate 512.00 MiB. GPU 0 has a total capacity of 8.00 GiB of which 0 bytes is "
    "free. Of the allocated memory {} GiB is allocated by PyTorch, and 1.50 GiB is reserved by "
    "PyTorch but unallocated. {}"
)


@pytest.mark.parametrize("allocated", [13.98, 7.9])
def test_a_cache_in_system_ram_is_no_fragmentation(allocated):
    assert read_oom(ON_8_GIB.format(allocated, "")).cause == "full"


def test_expandable_segments_are_not_advised_when_they_are_on():
    off, on = (read_oom(ON_8_GIB.format(6, end)) for end in ("", "expandable_segments is enabled."))
    assert off.cause == on.cause == "fragmentation"
    assert "expandable_segments:True" in off.remedy and "expandable_segments:True" not in on.remedy
