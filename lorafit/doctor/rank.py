"""One rank of the checks, under torchrun: `python -m lorafit.doctor.rank FOLDER FIRST`.

An error ends the process, as it leaves the other ranks waiting and perhaps the GPU unusable.
"""

import faulthandler
import gc
import os
import pickle
import sys
import traceback
from functools import partial
from pathlib import Path

from lorafit.doctor.checks import MODELS, KernelCheck, Row
from lorafit.doctor.launcher import PATIENCE, Workspace


def run_checks(space: Workspace, first: int) -> None:
    import torch

    from lorafit.doctor.kernels import kernel_rows
    from lorafit.doctor.models import save_model
    from lorafit.doctor.training import TrainingChecker
    from lorafit.world import World

    def prepare() -> None:
        for name in MODELS:
            save_model(name, space.models / name)
        space.started.touch()

    def report(index: int, rows: list[Row]) -> None:
        (unfinished := space.path / "rows").write_bytes(pickle.dumps(rows))
        unfinished.replace(space.rows(index))

    rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    backend = "nccl" if torch.cuda.is_available() else "gloo"
    torch.distributed.init_process_group(backend, (space.path / f"store-{first}").as_uri(), rank=rank, world_size=size)
    world = World.join()
    world.on_leader(prepare)
    training = TrainingChecker(space.models, world)
    for index, check in list(enumerate(pickle.loads(space.checks.read_bytes())))[first:]:
        faulthandler.dump_traceback_later(PATIENCE, exit=True)
        rows = kernel_rows(space.models, world) if isinstance(check, KernelCheck) else training.run(check)
        world.on_leader(partial(report, index, rows))  # the others wait, so that an error belongs to the next check
        gc.collect()  # the check's model holds memory, and process groups whose threads poll
        gc.freeze()  # what is left is long-lived, and need not be searched again


def main(space: Workspace, first: int) -> None:
    faulthandler.enable()
    faulthandler.dump_traceback_later(PATIENCE, exit=True)
    status = 0
    try:
        run_checks(space, first)
    except Exception as error:
        traceback.print_exc()
        place = traceback.extract_tb(error.__traceback__)[-1]
        message = f"{type(error).__name__}: {error}".splitlines()[0]
        with space.errors.open("a", encoding="utf-8") as file:
            print(f"rank {os.environ['RANK']}, {Path(place.filename).name}:{place.lineno}: {message}", file=file)
        status = 1
    os._exit(status)  # a clean exit would wait for collectives that a failed rank never joins


if __name__ == "__main__":
    main(Workspace(Path(sys.argv[1])), int(sys.argv[2]))
