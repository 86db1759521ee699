"""Which TOSA a program must keep to: version, profiles, extensions and level."""

from __future__ import annotations

from contextvars import ContextVar
from dataclasses import dataclass

from tosac_schemas.errors import TosacError


@dataclass(frozen=True, slots=True)
class Level:
    name: str
    max_rank: int
    max_kernel: int
    max_stride: int
    max_scale: int
    max_log2_size: int
    max_tensor_list_size: int


VERSIONS = ("1.0",)
PROFILES = ("INT", "FP")
EXTENSIONS = {"int16": "INT", "int4": "INT", "doubleround": "INT", "bf16": "FP", "fft": "FP"}  # the profile it extends
LEVELS = {
    "8k": Level("8k", 6, 8192, 8192, 256, 31, 64),
    "none": Level("none", 32, 2**31 - 1, 2**31 - 1, 2048, 63, 256),
}

_entered: ContextVar[tuple[TosaSpecification, ...]] = ContextVar("tosa_specifications", default=())


@dataclass(frozen=True, slots=True, repr=False)
class TosaSpecification:
    """`with spec:` makes a specification the current one for this thread or task."""

    version: str
    profiles: frozenset[str]
    extensions: frozenset[str] = frozenset()
    level: Level = LEVELS["8k"]

    def __post_init__(self) -> None:
        if self.version not in VERSIONS:
            raise TosacError(f"unknown TOSA version {self.version!r}; known: {', '.join(VERSIONS)}")
        if not self.profiles or not self.profiles.issubset(PROFILES):
            raise TosacError(f"a TOSA specification needs the profile INT, FP or both, not {sorted(self.profiles)}")
        for name in sorted(self.extensions):
            if name not in EXTENSIONS:
                raise TosacError(
                    f"unknown part {name!r} in a TOSA specification; profiles: {', '.join(PROFILES)}; "
                    f"extensions: {', '.join(EXTENSIONS)}; levels: {', '.join(LEVELS)}"
                )
            if EXTENSIONS[name] not in self.profiles:
                raise TosacError(f"the TOSA extension {name} needs the profile {EXTENSIONS[name]}")

    @classmethod
    def create_from_string(cls, text: str) -> TosaSpecification:
        """Parse a name such as `TOSA-1.0+INT+int16`, in any letter case."""
        head, *parts = text.strip().lower().split("+")
        if not head.startswith("tosa-"):
            raise TosacError(f"{text!r} is not a TOSA specification; write it like TOSA-1.0+INT+int16")
        profiles = frozenset(part.upper() for part in parts if part.upper() in PROFILES)
        levels = {part for part in parts if part in LEVELS} or {"8k"}
        if len(levels) > 1:
            raise TosacError(f"{text!r} names more than one level")
        extensions = frozenset(part for part in parts if part.upper() not in PROFILES and part not in LEVELS)
        return cls(head.removeprefix("tosa-"), profiles, extensions, LEVELS[levels.pop()])

    @classmethod
    def all_versions_and_profiles(cls) -> list[TosaSpecification]:
        return [cls(version, frozenset({profile})) for version in VERSIONS for profile in PROFILES]

    @classmethod
    def widest(cls) -> TosaSpecification:
        """The specification that admits whatever any other does."""
        return cls(VERSIONS[-1], frozenset(PROFILES), frozenset(EXTENSIONS), LEVELS["none"])

    @staticmethod
    def current() -> TosaSpecification:
        if not (entered := _entered.get()):
            raise TosacError("no TOSA specification is current; use `with TosaSpecification.create_from_string(...):`")
        return entered[-1]

    def support_integer(self) -> bool:
        return "INT" in self.profiles

    def support_float(self) -> bool:
        return "FP" in self.profiles

    def support_extension(self, name: str) -> bool:
        return name.lower() in self.extensions

    def includes(self, other: TosaSpecification) -> bool:
        """Whether this has the version, and every profile and extension, of `other`."""
        return self.version == other.version and self.profiles >= other.profiles and self.extensions >= other.extensions

    def __enter__(self) -> TosaSpecification:
        _entered.set((*_entered.get(), self))
        return self

    def __exit__(self, *_: object) -> None:
        _entered.set(_entered.get()[:-1])

    def __str__(self) -> str:
        parts = [name for name in (*PROFILES, *EXTENSIONS) if name in self.profiles or name in self.extensions]
        return "+".join([f"TOSA-{self.version}", *parts, *([self.level.name] if self.level.name != "8k" else [])])

    def __repr__(self) -> str:
        return str(self)
