"""What to join, and how."""

from dataclasses import dataclass
from pathlib import Path

from gpuemb.data.streams.location import Location

_LONGEST = 365 * 86400.0
_LOWEST_RATE = 1e-6


@dataclass(frozen=True)
class Job:
    """Durations are in seconds."""

    features: Location
    actions: Location
    out: Location
    state: Path
    window: float
    archive: Location | None = None
    max_delay: float = 600.0
    negative_rate: float = 1.0
    checkpoint_every: float = 10.0
    idle_after: float | None = None
    hold_positives: bool = False  # until their windows close, so that they never run ahead of the negatives
    once: bool = False

    def __post_init__(self) -> None:
        for name in ("window", "max_delay", "checkpoint_every", "idle_after"):
            seconds = getattr(self, name)
            if seconds is not None and not 0.01 <= seconds <= _LONGEST:
                raise ValueError(f"--{name.replace('_', '-')} must be from 0.01 s to 365 days, got {seconds:g} s")
        if not _LOWEST_RATE <= self.negative_rate <= 1:
            raise ValueError(f"--negative-rate must be from {_LOWEST_RATE:f} to 1, got {self.negative_rate}")
        for name, place in self.streams.items():
            for other_name, other in self.streams.items():
                if name != other_name and _is_read_with(place, other):
                    raise ValueError(f"--{name} must be apart from --{other_name}, but {place} is, or is in, {other}")
            if _is_read_with(self.state, place):
                raise ValueError(f"--state must not be among the files of --{name}")

    @property
    def sources(self) -> dict[str, Location]:
        return {"features": self.features, "actions": self.actions}

    @property
    def sinks(self) -> dict[str, Location]:
        return {"out": self.out} | ({"archive": self.archive} if self.archive else {})

    @property
    def streams(self) -> dict[str, Location]:
        return self.sources | self.sinks

    @property
    def set_aside(self) -> Path:
        return self.state / "set-aside"

    @property
    def staging(self) -> Path:
        return self.state / "staging"

    @property
    def checkpoints(self) -> Path:
        return self.state / "checkpoints"


def _is_read_with(inner: Location, outer: Location) -> bool:
    if not (isinstance(inner, Path) and isinstance(outer, Path)):
        return str(inner) == str(outer)
    inner, outer = inner.resolve(), outer.resolve()
    return inner.is_relative_to(outer) and not any(part[0] in "._" for part in inner.relative_to(outer).parts)
