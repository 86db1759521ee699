"""What a command stream takes for granted about the driver, as macros and as checks at build time."""

import re
from collections.abc import Iterator

from tosac_schemas.manifest import Estimate

_FAMILIES = ("55", "65", "85")
_PORTS = ("the SRAM port (0 or 1)", "the other port (2 or 3)")


def assumptions(name: str, estimate: Estimate) -> Iterator[str]:
    assert estimate.axi_ports
    upper, (_, family, macs) = name.upper(), estimate.accelerator.split("-")
    mode, system = (re.sub(r"\W", "_", text, flags=re.ASCII) for text in (estimate.memory_mode, estimate.system_config))
    constants, arena, cache = estimate.axi_ports
    settings = [("NPU_QCONFIG", "COMMANDS", constants), ("NPU_REGIONCFG_0", "WEIGHTS", constants)]
    settings += [("NPU_REGIONCFG_1", "ARENA", arena), ("NPU_REGIONCFG_2", "FAST_MEMORY", cache)][: 1 + (arena != cache)]
    yield "\n/* What the model was compiled for, and the AXI port that the driver must use for each of its regions. */"
    yield f'#define {upper}_NPU "{estimate.accelerator}"\n#define {upper}_SYSTEM_CONFIG "{system}"'
    yield f'#define {upper}_MEMORY_MODE "{mode}"'
    yield from (
        f"#define {upper}_{region}_AXI_PORT {port} /* {macro} selects {_PORTS[port]} */"
        for macro, region, port in settings
    )

    others = " || ".join(f"defined(ETHOSU{other})" for other in _FAMILIES if other != family[1:])
    yield "\n/* The driver's macros are checked where the build defines them. */\n#ifndef TOSAC_SKIP_DRIVER_CHECKS"
    yield f"#if (({others}) && !defined(ETHOSU{family[1:]})) || (defined(ETHOSU_MACS) && ETHOSU_MACS != {macs})"
    yield f'#error "{name} was compiled for {estimate.accelerator}, and the driver is built for another NPU."\n#endif'
    for macro, region, port in settings:
        # Firmware may copy constants to SRAM although the mode does not ask for it.
        if region not in ("COMMANDS", "WEIGHTS") or not port:
            yield f"#if defined({macro}) && ({macro}) / 2 != {port}"
            yield f'#error "{name} was compiled for {mode}, where {macro} selects {_PORTS[port]}."\n#endif'
    yield "#endif\n"
