"""Finding a Vela schedule that keeps within a budget of SRAM."""

from collections.abc import Callable

from tosac.targets.ethos_u.vela import VelaResult

_ATTEMPTS = 4
_FAST_ENOUGH = 1.02  # times the cycles without a budget


def fit_sram(run: Callable[[tuple[str, ...]], VelaResult], budget: int) -> VelaResult:
    """The fastest schedule found within `budget` bytes, or else the smallest, in at most six calls of `run(flags)`.

    To Vela, --arena-cache-size is only an aim, unless the SRAM is a dedicated cache. It leaves out fragmentation and
    constants in SRAM, and a lower aim sometimes gives a faster schedule, so the search steps down and does not bisect.
    """
    unlimited = run(())
    if unlimited.sram_bytes <= budget:
        return unlimited  # never aim higher than the memory mode does: a dedicated SRAM is only that large
    found, aim = [unlimited], budget
    for attempt in range(_ATTEMPTS):
        result = run((f"--arena-cache-size={aim}",))
        found.append(result)
        excess = result.sram_bytes - budget
        if excess <= 0 and result.cycles <= unlimited.cycles * _FAST_ENOUGH:
            break
        if excess > 0 and attempt == 0:
            found.append(run(("--optimise=Size",)))
            if found[-1].sram_bytes > budget and found[-1].sram_bytes <= result.sram_bytes:
                break  # no aim gets below this
        # Schedules change in jumps, so a small excess needs a step that is larger than itself.
        aim = max(aim - max(excess, budget // 50 << attempt), 0) if excess > 0 else aim * 4 // 5
    fitting = [result for result in found if result.sram_bytes <= budget]
    if fitting:
        return min(fitting, key=lambda result: (result.cycles, result.sram_bytes))
    return min(found, key=lambda result: (result.sram_bytes, result.cycles))
