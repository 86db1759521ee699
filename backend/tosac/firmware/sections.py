"""The macros with which firmware puts a model's constants in a linker section."""

from collections.abc import Iterator, Sequence

from tosac_schemas.manifest import Manifest


def needs_sram(manifest: Manifest) -> bool:
    return any(each.estimate and each.estimate.needs_weights_in_sram for each in manifest.partitions)


def attributes_macro(suffix: str, owners: Sequence[str], must_be_in_sram: bool = False) -> Iterator[str]:
    """Defines the first owner's macro, by default as that of the next: a partition's as its method's or its model's."""
    own, *others = (f"{owner.upper()}_{suffix}" for owner in owners)
    for other in others:
        yield f"#if !defined({own}) && defined({other})\n#define {own} {other}\n#endif"
    yield f"#ifndef {own}"
    if must_be_in_sram:
        yield (
            f'#error "{owners[-1]} was compiled for weights in SRAM, and they would be linked to flash. '
            f"Define {owners[-1].upper()}_{suffix} as __attribute__((section(NAME))), with a section of SRAM that the "
            'NPU can read and that start-up code fills. Or compile the model with the memory mode Shared_Sram."'
        )
    yield f"#define {own}\n#endif"
