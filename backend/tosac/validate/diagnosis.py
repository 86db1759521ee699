"""What a wrong result, an error or silence looks like, from the evidence that the device can give."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from tosac.validate.device import Inference, Reply, Silence
from tosac_schemas.manifest import Estimate, Manifest

_BAD_VALUE = -100  # These are from tosac_port.h and tosac_job.h.
_OTHER_ARENA = -101
_BUSY = -102
_DRIVERS_ERRORS = (-1, -2)
_CACHE_HOOKS = "Supply the driver's ethosu_flush_dcache and ethosu_invalidate_dcache, as its version declares them."
_CRASH = (
    "Look for a fault with a debugger: a stack that is too small, an FPU that is off, or an arena that is too small."
)


class Evidence(NamedTuple):
    """On the first call that differed."""

    inference: Inference
    is_stale: bool  # A wrong output is the one of the call before.
    is_repeatable: bool
    is_right_with_a_synced_cache: bool
    follows_other_calls: bool  # that have left it a state


def of_constants(names: Sequence[str], changed_later: bool = False) -> str:
    listed = ", ".join(names)
    if changed_later:
        return f"Something has written over {listed} since the first check. Look for an overrun of a buffer or a stack."
    return (
        f"The firmware's weights or commands are not the bundle's: the checksum of {listed} differs. Look for a stale "
        "object file, a section that the flash tool skips or start-up code does not copy, or external flash that is "
        "not set up."
    )


def of_a_difference(evidence: Evidence, manifest: Manifest, operators: Sequence[str]) -> Iterator[str]:
    """`operators` are those that the user wrote."""
    estimate = _estimate_of(manifest)
    if estimate is None:
        yield _without_an_npu(evidence)
        return
    if evidence.is_right_with_a_synced_cache:
        yield (
            "A cache hook is missing: the result is right once the arena's data cache is cleaned and invalidated "
            f"around each job of the NPU. {_CACHE_HOOKS}"
        )
        return
    routing = list(_of_routing(evidence.inference, estimate))
    yield from routing
    if operators:
        yield f"First check what you wrote, which `--device qemu` runs with no board: {', '.join(operators)}."
    if evidence.is_stale or not evidence.is_repeatable:
        seen = (
            "The output is that of the call before" if evidence.is_stale else "A repeat of the call gave another result"
        )
        yield (
            f"{seen}, which looks like a missing cache hook. {_CACHE_HOOKS} If it has them, something else uses the "
            "arena or the fast memory, or the NPU does not see the arena at the CPU's address."
        )
    elif not routing:
        yield (
            "A repeat of the call gave the same wrong result, which looks like a wrong memory mode: the NPU reads "
            f"other memory than the CPU has written. {_memory_advice(estimate)}"
        )
    if evidence.is_repeatable and evidence.follows_other_calls:
        yield "The calls before it were right, so check too that nothing writes over the state between calls."


def of_a_difference_under_qemu() -> str:
    return (
        "QEMU has no cache and one kind of memory, so the C itself gives this result. Check any operator that you "
        "wrote. Otherwise it is a fault in tosac: please report it."
    )


def _without_an_npu(evidence: Evidence) -> str:
    if not evidence.is_repeatable:
        return (
            "A repeat of the call gave another result. Something else writes to the arena, such as a stack or a DMA, "
            "or an interrupt does not save the FPU's registers."
        )
    return (
        "A repeat of the call gave the same wrong result. Check any operator that you wrote, that the arena is as "
        "large as the header says, and that the FPU rounds to nearest. If `--device qemu` fails too, please report it."
    )


def _of_routing(inference: Inference, estimate: Estimate) -> Iterator[str]:
    """Constants on the SRAM port are always allowed, as firmware may have copied them there."""
    if estimate.axi_ports is None or not (inference.sram_reads or inference.external_reads):
        return
    constants, arena, _ = estimate.axi_ports
    seen = None
    if arena == 0 and inference.external_writes:
        seen = "wrote to the arena through its external port, and not its SRAM port"
    elif arena == 1 and not inference.external_writes:
        seen = "wrote to the arena through its SRAM port, and not its external port"
    elif constants == arena == 0 and inference.external_reads:
        seen = "read through its external port, which this mode does not use"
    if seen:
        yield f"This looks like a wrong memory mode: by its counters, the NPU {seen}. {_memory_advice(estimate)}"


def notes_on_routing(inference: Inference, manifest: Manifest) -> Iterator[str]:
    """For firmware whose results are right."""
    estimate = _estimate_of(manifest)
    if estimate and any(_of_routing(inference, estimate)):
        yield (
            f"By its counters, the NPU does not use its ports as {estimate.memory_mode} has them, so the estimate is "
            f"for another system. {_memory_advice(estimate)}"
        )


def _memory_advice(estimate: Estimate) -> str:
    return (
        f"The model was compiled for {estimate.memory_mode}. Check that the weights and the arena lie where the NPU "
        "can reach them, and that the driver's NPU_QCONFIG and NPU_REGIONCFG_* match the header's *_AXI_PORT."
    )


def of_a_status(inference: Inference, manifest: Manifest, operators: Sequence[str], is_emulated: bool) -> str:
    """`operators` are those that the user wrote. Their errors come back as they are, and so do the driver's."""
    estimate = _estimate_of(manifest)
    if inference.status == _BAD_VALUE:
        return (
            "The model returned TOSAC_BAD_VALUE, for an index out of range or a NaN that Python did not meet. So a "
            "constant, the state or a result on the way is wrong." + (f" {_CACHE_HOOKS}" if estimate else "")
        )
    if inference.status == _OTHER_ARENA:
        return "The model returned TOSAC_OTHER_ARENA: something has written over the start of the arena."
    if inference.status == _BUSY:
        return "The model returned TOSAC_BUSY: the firmware has started an inference, and has not waited for it."
    own = f"an operator that you wrote ({', '.join(operators)})" if operators else "an operator that you wrote"
    driver_may_have_failed = inference.status in _DRIVERS_ERRORS and not is_emulated
    if estimate is None or (operators and not driver_may_have_failed):
        return f"The model returned {inference.status}, which must come from {own}."
    if operators:
        return (
            f"The model returned {inference.status}, either from {own} or from the driver. Give your operators' errors "
            f"positive numbers to tell them apart. If it was not yours: {_of_the_drivers_status(inference, estimate)}"
        )
    return _of_the_drivers_status(inference, estimate)


def _of_the_drivers_status(inference: Inference, estimate: Estimate) -> str:
    if not inference.npu_jobs:
        return (
            f"The driver returned {inference.status}, and no job was seen to start. Check that the NPU is an "
            f"{estimate.accelerator}, that ethosu_init succeeded with {estimate.fast_scratch_bytes:,} bytes of fast "
            "memory or more, and that the arena is aligned."
        )
    return (
        f"The driver returned {inference.status} after starting the NPU. That is a bus error or a timeout, and looks "
        f"like a wrong memory mode. {_memory_advice(estimate)}"
    )


def of_restarts() -> str:
    return f"The device keeps restarting. A watchdog may have run out, or the supply may sag under load. {_CRASH}"


def of_silence_at_first(silence: Silence, name: str, seconds: float, has_a_log: bool) -> str:
    calls = f"that the firmware calls {name}_validate"
    if silence.was_echoed:
        return f"The line only echoes what is sent. Check the wiring, {calls}, and that no shell has the port."
    if not silence.received_bytes:
        return (
            f"The device sent nothing in {seconds:g} s. Check the port, {calls}, that tosac_read_byte and "
            "tosac_write_byte use this line, and that no terminal has it open."
        )
    if has_a_log:
        return f"The device sent text but no answer in {seconds:g} s. Check {calls}, and that tosac_read_byte works."
    return (
        f"The device sent {silence.received_bytes:,} bytes in {seconds:g} s, but no answer and no text. Check the baud "
        "rate (--baud), and that the line carries all 8 bits."
    )


def of_silence(silence: Silence, manifest: Manifest) -> str:
    estimate = _estimate_of(manifest)
    longer = "If it is only slow, raise --timeout."
    if silence.progress is Reply.NPU_BEGAN and estimate:
        return (
            "The NPU started a job and never finished it. Check that its interrupt is enabled and calls "
            f"ethosu_irq_handler. A wrong memory mode can hang it too. {_memory_advice(estimate)} {longer}"
        )
    if silence.progress is not None:
        return f"The inference began and never ended, in the CPU's code or the driver's. {_CRASH} {longer}"
    if silence.received_bytes:
        return (
            "The device stopped answering, though bytes still come. The line may lose too many, or log text may cut "
            "into every reply. Lower the baud rate, or turn the log off."
        )
    return f"The device stopped answering. Check the cable, and that the UART recovers from an overrun. {_CRASH}"


def _estimate_of(manifest: Manifest) -> Estimate | None:
    """That of the partition which needs the most fast memory. None with no NPU."""
    estimates = [partition.estimate for partition in manifest.partitions if partition.estimate]
    return max(estimates, key=lambda each: each.fast_scratch_bytes, default=None)
