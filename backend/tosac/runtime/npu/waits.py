"""Adding the waits that Vela leaves out, as it may before a DMA over the last image of a batch."""

from collections.abc import Collection, Iterator

from tosac.runtime.npu.errors import StreamError
from tosac.runtime.npu.hazards import edited, find_hazards
from tosac.runtime.npu.stream import Operation, Wait, as_bytes, read_container, read_instructions


def with_missing_waits(stream: bytes) -> bytes:
    """A further wait can only cost time. A stream that cannot be followed stays as it is, for its check to report."""
    try:
        npu, commands = read_container(stream)
        # A U85's kernel may be in the middle of a chain, which no wait may cut.
        early = {each.later_number for each in find_hazards(stream) if each.later is Operation.DMA or not npu.is_u85}
        if not early:
            return stream
        words = list(_waiting_before(early, commands))
        return edited(stream, as_bytes(words))
    except StreamError:
        return stream


def _waiting_before(numbers: Collection[int], commands: bytes) -> Iterator[int]:
    number = 0
    for instruction in read_instructions(commands):
        if instruction.is_operation:
            number += 1
            if number in numbers:
                yield from (Wait.KERNEL, Wait.DMA)
        yield from instruction.words
