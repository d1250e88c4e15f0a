"""The likely cause of each kind of hang, and the fix that fits it.

A rank that skips a batch and a rank that has fewer batches announce the same calls. So where the
calls do not show the cause, it is read from the user's source around them.
"""

import ast
import linecache
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from helpers.workers.collectives.matching import Mismatch
from helpers.workers.messages import Call

_ABOUT_THE_RANK = re.compile(
    r"\b(get_|local_|global_|ddp_)?rank\b|is_main|is_master|master_process|is_global_zero",
    re.IGNORECASE,
)
_LOOPS = ast.For | ast.While
_FUNCTIONS = ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda
_RULE = "Every rank must call the same collectives in the same order."
_AGREE = "all_reduce a flag with op=dist.ReduceOp.MAX"


@dataclass(frozen=True)
class Advice:
    """The `cause` and the `advice` of a `CollectiveError`."""

    cause: str
    text: str


MESSAGE_SIZE = Advice("sizes", "Receive into a tensor of the size and dtype that is sent.")
SIZES = Advice(
    "sizes",
    "Every rank must pass the same size, dtype, reduce operation and root. Build the same model "
    "on all ranks; pad uneven data, or use all_gather_object.",
)
SPLITS = Advice(
    "sizes",
    "Each rank must expect as many elements from another as that one sends it. Exchange the sizes "
    "first, and pass them as input_split_sizes and output_split_sizes.",
)
GROUPS = Advice(
    "groups",
    "Every rank must call new_group for every group, in the same order, even for a group that it "
    "is not in. Create all the groups first, and then let each rank pick its own.",
)
DROPPED_REQUEST = Advice(
    "dropped-request",
    "Keep the request that isend or irecv returns, and call its wait(). If a request is dropped, "
    "its message may never arrive, and the other rank then waits forever.",
)
DEADLOCK = Advice(
    "deadlock",
    "Pair every send with a recv, and let one side send first. Create groups, and call "
    "collectives, in the same order on every rank.",
)
ORDER = Advice(
    "order", f"{_RULE} Look for one inside an `if` on the rank, or after an early `return`."
)
UNEVEN_BATCHES = Advice(
    "uneven-batches",
    f"{_RULE} DDP's backward() is one, so each rank needs the same number of batches: use a "
    "DistributedSampler, or put the loop inside `with model.join():`.",
)
UNEVEN_EVALUATION = Advice(
    "uneven-batches",
    f"{_RULE} A DDP model broadcasts its buffers in forward, so each rank needs the same number "
    "of batches: use a DistributedSampler. To train on unequal numbers, put the loop inside "
    "`with model.join():`. To evaluate on unequal numbers, call `model.module`.",
)
FORWARD_ON_ONE_RANK = Advice(
    "rank-branch",
    f"{_RULE} A DDP model broadcasts its buffers in forward: to evaluate on one rank alone, call "
    "`model.module`.",
)
STEP_ON_ONE_RANK = Advice(
    "rank-branch",
    f"{_RULE} DDP's backward() and a SyncBatchNorm layer in training mode both issue them, and "
    "here only some ranks get that far. Move the line out of the branch, so that all ranks run it.",
)
UNKNOWN_IN_DDP = Advice(
    "order",
    f"{_RULE} DDP issues them when it is built, in forward and in backward(), so every rank must "
    "run each of those equally often. Give all ranks the same number of batches, and let none "
    "skip a batch alone. To evaluate on one rank alone, call `model.module`.",
)
MODEL_BRANCH = Advice(
    "model-branch",
    f"{_RULE} All ranks ran this backward(), but not all of them averaged the same gradients. If "
    "the model has a branch that only some ranks take, pass find_unused_parameters=True to DDP. "
    "If you use no_sync(), enter it in the same steps on every rank.",
)


def _skipped_batch(line: str) -> Advice:
    return Advice(
        "skipped-batch",
        f"{_RULE} This loop can skip a batch on one rank alone ({line}). All ranks must agree on "
        f"the skip: {_AGREE}, and skip on every rank if it is set. If no rank skipped, they have "
        "different numbers of batches: use a DistributedSampler.",
    )


def _early_exit(line: str) -> Advice:
    return Advice(
        "early-exit",
        f"{_RULE} One rank can leave this loop alone ({line}). All ranks must agree to stop: "
        f"{_AGREE}, and stop on every rank if it is set. If no rank left early, they have "
        "different numbers of batches: use a DistributedSampler.",
    )


def for_deadlock(dropped: Mapping[int, str]) -> Advice:
    """Choose the advice for ranks that all wait for each other.

    `dropped` has the line of each rank that dropped a request.
    """
    if not dropped:
        return DEADLOCK
    rank, where = min(dropped.items())
    text = f"Rank {rank} dropped a request {where}\n{DROPPED_REQUEST.text}"
    return Advice(DROPPED_REQUEST.cause, text)


def for_mismatch(mismatch: Mismatch) -> Advice:
    """Choose the advice for calls that do not match: from the calls, or else from the code."""
    if mismatch.kind != "collective":
        by_kind = {"message": MESSAGE_SIZE, "group": GROUPS, "dropped-request": DROPPED_REQUEST}
        return by_kind[mismatch.kind]
    calls = list(mismatch.calls.values())
    # Calls of one name with different arguments are the same call made wrongly, unless DDP issued
    # one of them from another line: then the ranks are at different places in the program.
    strayed = any(call.by_ddp for call in calls) and len({call.where for call in calls}) > 1
    if len({call.name for call in calls}) == 1 and not strayed:
        if len({call.payload for call in calls}) > 1:
            return SIZES
        if calls[0].sends and len(calls) == len(mismatch.members):
            return SPLITS
    if _same_backward_pass(mismatch):
        return MODEL_BRANCH
    return _from_the_source(calls, everyone_called=len(calls) == len(mismatch.members))


def _same_backward_pass(mismatch: Mismatch) -> bool:
    """Whether a rank has been through the very backward pass in which another one waits."""
    passes = mismatch.backward_passes
    waiting = {rank for rank, call in mismatch.calls.items() if call.by_ddp and call.in_backward}
    return any(passes[other] >= passes[r] for r in waiting for other in passes.keys() - waiting)


def _from_the_source(calls: list[Call], everyone_called: bool) -> Advice:
    """Estimate from the user's code why only some ranks reached these calls."""
    contexts = [(call, _context_of(call.stack)) for call in calls]
    # If every rank is inside the same `if`, it is not what set them apart.
    all_in_one = everyone_called and len({context.rank_branch for _, context in contexts}) == 1
    for call, context in contexts:
        if context.rank_branch and not all_in_one:
            return _for_a_branch(call)
    for _, context in contexts:
        if context.skip:
            return _skipped_batch(context.skip)
    for _, context in contexts:
        if context.early_exit:
            return _early_exit(context.early_exit)
    for call, context in contexts:
        if call.by_ddp and context.in_loop:
            return UNEVEN_EVALUATION if call.name == "broadcast" else UNEVEN_BATCHES
    return UNKNOWN_IN_DDP if any(call.by_ddp for call in calls) else ORDER


def _for_a_branch(call: Call) -> Advice:
    if not call.by_ddp:
        return ORDER
    return FORWARD_ON_ONE_RANK if call.name == "broadcast" else STEP_ON_ONE_RANK


@dataclass(frozen=True)
class _Context:
    """What encloses a call, in its own function and in those that called it."""

    in_loop: bool = False
    rank_branch: tuple[str, int] | None = None  # File and line of an `if` on the rank.
    skip: str = ""  # A line with which one rank can leave out this call for one batch, quoted.
    early_exit: str = ""  # A `break` or `return` in a loop around it, quoted.


def _context_of(stack: Sequence[tuple[str, int]]) -> _Context:
    """Read the code around each (file, line) of a stack, from the innermost outwards."""
    in_loop, rank_branch, skip, early_exit = False, None, "", ""
    for file, line in stack:
        for node in _enclosing(file, line):
            if isinstance(node, ast.If) and _ABOUT_THE_RANK.search(ast.unparse(node.test)):
                rank_branch = rank_branch or (file, node.lineno)
            if not in_loop:  # The innermost loop is the one over batches.
                skip = skip or _skipping_statement(file, node, line)
            if isinstance(node, _LOOPS):
                in_loop = True
                exits = (jump for jump in _jumps(node) if not isinstance(jump, ast.Continue))
                early_exit = early_exit or next((_quote(file, jump) for jump in exits), "")
    return _Context(in_loop, rank_branch, skip if in_loop else "", early_exit)


def _enclosing(file: str, line: int) -> Iterator[ast.AST]:
    """Yield the nodes around a line, from the innermost out to its function."""
    linecache.checkcache(file)  # The user may have edited it since the last launch.
    try:
        tree = ast.parse("".join(linecache.getlines(file)))
    except (SyntaxError, ValueError):
        return
    around = [
        node
        for node in ast.walk(tree)  # Parents come before their children.
        if isinstance(node, ast.stmt) and node.lineno <= line <= (node.end_lineno or 0)
    ]
    for node in reversed(around):
        yield node
        if isinstance(node, _FUNCTIONS):
            return


def _skipping_statement(file: str, node: ast.AST, line: int) -> str:
    """Quote the statement with which `node` can leave out a line inside it, if there is one."""
    if isinstance(node, ast.If) and not node.orelse:
        return _quote(file, node)
    if isinstance(node, ast.Try):
        swallows = any(not isinstance(handler.body[-1], ast.Raise) for handler in node.handlers)
        return _quote(file, node) if swallows else ""
    if isinstance(node, _LOOPS | _FUNCTIONS):
        kind = ast.Continue if isinstance(node, _LOOPS) else ast.Return  # From a step function.
        before = (jump for jump in _jumps(node) if isinstance(jump, kind) and jump.lineno < line)
        return next((_quote(file, jump) for jump in before), "")
    return ""


def _jumps(parent: ast.AST) -> Iterator[ast.stmt]:
    """Yield a loop's or a function's own `continue`, `break` and `return` statements."""
    for node in ast.iter_child_nodes(parent):
        if isinstance(node, ast.Continue | ast.Break | ast.Return):
            yield node
        elif not isinstance(node, _LOOPS | _FUNCTIONS):
            yield from _jumps(node)


def _quote(file: str, node: ast.stmt) -> str:
    return f"line {node.lineno}: `{linecache.getline(file, node.lineno).strip()}`"
