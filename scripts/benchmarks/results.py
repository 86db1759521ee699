"""One run's figures, and the ratios between the tools."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

TARGETS = ("ethos-u55-128", "ethos-u85-256")

Figures = dict[str, Any]


@dataclass
class Results:
    machine: str
    versions: dict[str, dict[str, str]] = field(default_factory=dict)  # by tool and package
    runs: dict[str, dict[str, dict[str, Figures]]] = field(default_factory=dict)  # by target, model and tool
    growth: dict[str, dict[str, Figures]] = field(default_factory=dict)  # by graph and number of layers
    memory: dict[str, Figures] = field(default_factory=dict)  # by number of samples
    simulator: dict[str, dict[str, float]] = field(default_factory=dict)  # by model and runtime

    @property
    def tools(self) -> list[str]:
        return list(self.versions)

    @property
    def baselines(self) -> list[str]:
        return [tool for tool in self.versions if tool != "tosac"]

    def pairs(self, target: str, key: str, tools: Sequence[str]) -> dict[str, tuple[float, list[float]]]:
        """tosac's figure and those of `tools`, for each model that both sides compiled."""
        found = {}
        for model, runs in self.runs[target].items():
            theirs = [runs[tool][key] for tool in tools if key in runs[tool]]
            if theirs and key in runs["tosac"]:
                found[model] = runs["tosac"][key], theirs
        return found

    def cost_ratios(self, target: str, key: str) -> dict[str, float]:
        """tosac's cost over the better baseline's."""
        return {model: ours / min(theirs) for model, (ours, theirs) in self.pairs(target, key, self.baselines).items()}

    def db_gains(self, target: str) -> dict[str, float]:
        return {model: ours - max(theirs) for model, (ours, theirs) in self.pairs(target, "db", self.baselines).items()}

    def speed_ups(self, target: str, tool: str) -> dict[str, float]:
        return {model: theirs / ours for model, (ours, (theirs,)) in self.pairs(target, "seconds", [tool]).items()}
