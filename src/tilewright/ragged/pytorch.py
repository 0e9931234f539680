"""A plan under `torch.compile`. `operators/pytorch.py` says when to import it."""

from collections.abc import Sequence
from dataclasses import replace
from operator import index
from typing import Any

import torch

from tilewright.core.errors import InputError
from tilewright.core.program import Buffer
from tilewright.operators.pytorch import outside_graph, step
from tilewright.operators.tracing import enrolled
from tilewright.ragged.items import LINE_BYTES
from tilewright.ragged.memory import Memory

_Y = 2
# Stands for all the buffers of our own. Each plan that has one changes it, so the compiler keeps them in
# order.
_own_buffers = torch.zeros((), device="cpu")


def _run(plan: Any, *tensors: Any) -> None:
    """`tensors` has one for each memory but Y's, then any for Y, and then any `_own_buffers`."""
    memories = list(plan._memories)
    if not _can_join(plan._key):
        raise InputError(
            "a buffer of the plan has been handed out or has moved since compiling; compile again"
        )
    given: list[Any] = [
        *tensors[:_Y],
        tensors[len(memories) - 1] if memories[_Y].tensor is not None else None,
    ]
    given += tensors[_Y : len(memories) - 1]
    stand_ins = [_over(memory, tensor) for memory, tensor in zip(memories, given, strict=True)]
    if all(one is other for one, other in zip(stand_ins, memories, strict=True)):
        plan()
        return
    plan._call(tuple(stand_ins))
    if stand_ins[_Y] is not memories[_Y]:
        given[_Y].copy_(stand_ins[_Y].buffer.owner)


_step = step(_run, name="ragged_plan")


def _over(memory: Memory, tensor: Any) -> Memory:
    """The compiler may pass a copy of a tensor. The kernel needs that to lie just as the original does."""
    if tensor is None or (tensor.data_ptr(), tensor.stride()) == (memory.pointer, memory.tensor.stride()):
        return memory
    itemsize = tensor.element_size()
    room = tensor.new_empty(memory.size + LINE_BYTES // itemsize)
    skipped = -room.data_ptr() % LINE_BYTES // itemsize
    copy = room.as_strided(tensor.shape, memory.tensor.stride(), skipped + memory.origin)
    # An axis of stride 0 has one element.
    distinct = tuple(slice(None if stride else 1) for stride in copy.stride())
    copy[distinct].copy_(tensor[distinct])
    buffer = Buffer(room.data_ptr() + skipped * itemsize, memory.buffer.nbytes, copy)
    return replace(memory, buffer=buffer, pointer=copy.data_ptr())


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _can_join(key: int) -> bool:
    """The compiler must know every tensor through which the caller's code can reach the plan's memory."""
    return all(
        memory.tensor.data_ptr() == memory.pointer if memory.tensor is not None else memory.is_private
        for memory in enrolled(key)._memories
    )


def call(plan: Any, memories: Sequence[Memory]) -> None:
    if not _can_join(index(plan._key)):
        outside_graph(plan)
        return
    tensors = [None if memory.tensor is None else memory.tensor.detach() for memory in memories]
    outputs = [] if tensors[_Y] is None else [tensors[_Y]]
    if any(each is None for each in tensors):
        outputs.append(_own_buffers)
    _step(plan._key, tensors[:_Y] + tensors[_Y + 1 :], outputs)
