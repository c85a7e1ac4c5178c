"""What a launcher asks of its ranks."""

from dataclasses import dataclass

from lorafit.config.changes import changed_keys
from lorafit.plan.plan import Plan


@dataclass(frozen=True)
class Assignment:
    plan: Plan
    resume: bool = False
    entry: str = "lorafit.engine.rank:Rank"  # `module:class`; made with the World, its methods are the commands

    def differences(self, other: "Assignment") -> list[str]:
        keys = [key for key in changed_keys(other.plan.config, self.plan.config) if key != "output_dir"]
        return (
            keys + ["--nproc"] * (self.plan.layout != other.plan.layout) + ["--resume"] * (self.resume != other.resume)
        )
