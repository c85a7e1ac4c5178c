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
        """The layouts are not compared: unequal nodes may each choose another, and all take node 0's."""
        keys = [key for key in changed_keys(other.plan.config, self.plan.config) if key != "output_dir"]
        flags = {"--nproc": self.plan.layout.ranks != other.plan.layout.ranks, "--resume": self.resume != other.resume}
        return keys + [flag for flag, differs in flags.items() if differs]
