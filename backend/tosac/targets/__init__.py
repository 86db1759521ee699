"""The targets, by name."""

from __future__ import annotations

import difflib
from typing import TYPE_CHECKING

from tosac_schemas.errors import TosacError

if TYPE_CHECKING:
    from tosac.targets.base import Target

_ETHOS_U = {"u55": (32, 64, 128, 256), "u65": (256, 512), "u85": (128, 256, 512, 1024, 2048)}

DESCRIPTIONS = {
    "tosa-1.0+fp": "TOSA's float profile; add +bf16 for bfloat16",
    "tosa-1.0+int": "TOSA's integer profile; add +int16 or +int4 for those widths",
    **{
        f"ethos-{family}-{macs}": f"Arm Ethos-{family.upper()} with {macs} multipliers, through Vela"
        for family, sizes in _ETHOS_U.items()
        for macs in sizes
    },
    "tflite": "LiteRT, in float or in integers",
    "tflite-micro": "TFLite Micro, with its integer kernels only",
    "neutron-imxrt700": "The Neutron NPU of NXP's i.MX RT700, through NXP's converter",
}


def get_target(name: str) -> Target:
    """Imports only the target that is asked for, so that listing them stays instant."""
    key = str(name).strip().lower()
    if key.startswith("tosa-"):
        from tosac.targets.tosa import TosaTarget

        return TosaTarget(key)
    if key.startswith("ethos-") and key in DESCRIPTIONS:
        from tosac.targets.ethos_u.target import EthosUTarget

        return EthosUTarget(key)
    if key.startswith("tflite") and key in DESCRIPTIONS:
        from tosac.targets.tflite import MicroTarget, TfliteTarget

        return TfliteTarget() if key == "tflite" else MicroTarget()
    if key.startswith("neutron-") and key in DESCRIPTIONS:
        from tosac.targets.neutron.target import NeutronTarget

        return NeutronTarget(key)
    nearest = difflib.get_close_matches(key, DESCRIPTIONS, 1, 0.4)
    hint = f"Did you mean {nearest[0]}? " if nearest else ""
    raise TosacError(f"There is no target {name!r}. {hint}`tosac targets` lists them.")
