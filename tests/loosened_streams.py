"""Command streams with one wait taken out, or with one block dependency raised."""

from tosac.runtime.npu.registers import Register
from tosac.runtime.npu.stream import Operation, Wait, as_bytes, read_container, read_instructions, with_commands

KERNELS = set(Operation) - {Operation.DMA}


def commands_of(stream):
    """Each is a tuple of one word, or of two."""
    return [instruction.words for instruction in read_instructions(read_container(stream)[1])]


def packed(commands):
    return b"".join(map(as_bytes, commands))


def without_each_wait(stream):
    """Pairs of the wait's kind and the stream."""
    commands = commands_of(stream)
    for place, (word, *_) in enumerate(commands):
        if word & 0xFFFF in set(Wait):
            yield Wait(word & 0xFFFF), with_commands(stream, packed(commands[:place] + commands[place + 1 :]))


def with_each_dependency_raised(stream):
    """To the most that the NPU allows, for one operation at a time. The first has nothing to depend on."""
    commands = commands_of(stream)
    most = 7 if read_container(stream)[0].is_u85 else 3
    dependency, is_first = 0, True
    for place, (word, *_) in enumerate(commands):
        if word & 0xFFFF == Register.BLOCK_DEPENDENCY:
            dependency = word >> 16
        elif word & 0xFFFF in KERNELS:
            if dependency < most and not is_first:
                raised, restored = ((value << 16 | Register.BLOCK_DEPENDENCY,) for value in (most, dependency))
                changed = [*commands[:place], raised, (word,), restored, *commands[place + 1 :]]
                yield with_commands(stream, packed(changed))
            is_first = False
