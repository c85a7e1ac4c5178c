"""The routes of the SDK's RestClient: runs, checkpoints and downloads. Those that only read run on worker threads."""

import asyncio
import hmac
import time
from contextlib import suppress
from datetime import UTC, datetime
from typing import Annotated
from urllib.parse import quote

from fastapi import APIRouter, HTTPException, Query, Request
from fastapi.responses import FileResponse

from lorafit.errors import InputError
from lorafit.server import protocol
from lorafit.server.scheduler import at_once
from lorafit.server.service import Service, Serving
from lorafit.server.store import EXTERNAL, SAMPLERS, STATES, TYPES, Address, NotFound, RunRecord
from lorafit.server.training import Json

DOWNLOAD = "/download/"  # the one route that takes a signature in place of the key
CHECKPOINT = "/api/v1/training_runs/{run}/checkpoints/{kind}/{name}"
STORE_LANE = "the store"

Count = Annotated[int, Query(ge=0)]
router = APIRouter()


@router.get("/api/v1/training_runs")
def list_runs(service: Serving, limit: Count = 20, offset: Count = 0) -> Json:
    records = sorted(map(service.store.run, service.store.run_ids()), key=lambda record: record.created, reverse=True)
    runs = [_run(service, record) for record in records[offset : offset + limit]]
    return {"training_runs": runs, "cursor": {"offset": offset, "limit": limit, "total_count": len(records)}}


@router.get("/api/v1/training_runs/{run}")
def get_run(service: Serving, run: str) -> Json:
    return _run(service, service.store.run(run))


@router.get("/api/v1/training_runs/{run}/checkpoints")
def list_checkpoints(service: Serving, run: str) -> Json:
    return {"checkpoints": _checkpoints(service, [service.store.run(run).id])}


@router.get("/api/v1/checkpoints")
def list_all_checkpoints(service: Serving, limit: Count = 100, offset: Count = 0) -> Json:
    found = _checkpoints(service, service.store.run_ids())
    cursor = {"offset": offset, "limit": limit, "total_count": len(found)}
    return {"checkpoints": found[offset : offset + limit], "cursor": cursor}


@router.post("/api/v1/weights_info")
def weights_info(service: Serving, request: protocol.OfCheckpoint) -> Json:
    service.store.folder(address := Address.parse(request.tinker_path))
    lora = service.store.run(address.run).lora
    targets = lora.model_dump(exclude={"rank", "seed"})
    return {"base_model": service.settings.name, "is_lora": True, "lora_rank": lora.rank, **targets}


@router.delete(CHECKPOINT)
async def delete(service: Serving, run: str, kind: str, name: str) -> None:
    work = at_once(service.training.delete, Address.of(run, kind, name))
    await asyncio.wrap_future(service.scheduler.submit(STORE_LANE, work))


@router.put(CHECKPOINT + "/ttl")
async def set_ttl(service: Serving, run: str, kind: str, name: str, request: protocol.NewTtl) -> None:
    work = at_once(service.store.set_ttl, Address.of(run, kind, name), request.ttl_seconds)
    await asyncio.wrap_future(service.scheduler.submit(STORE_LANE, work))


@router.get(CHECKPOINT + "/external_weights_urls")
def download_links(service: Serving, run: str, kind: str, name: str, request: Request) -> Json:
    if (address := Address.of(run, kind, name)).kind != EXTERNAL:
        raise InputError(f"{address} cannot be downloaded. Use what save_weights_external returns.")
    folder, expires = service.store.folder(address), int(time.time()) + service.settings.link_seconds
    urls = {}
    for file in (each.relative_to(folder).as_posix() for each in folder.rglob("*") if each.is_file()):
        path = f"{run}/{name}/{file}"
        query = f"expires={expires}&signature={_signature(service, path, expires)}"
        urls[file] = f"{str(request.base_url).rstrip('/')}{DOWNLOAD}{quote(path)}?{query}"
    return {"urls": urls, "expires": datetime.fromtimestamp(expires, UTC)}


@router.get(DOWNLOAD + "{path:path}")
def download(service: Serving, path: str, expires: int = 0, signature: str = "") -> FileResponse:
    if (
        not hmac.compare_digest(signature.encode(), _signature(service, path, expires).encode())
        or expires < time.time()
    ):
        raise HTTPException(403, "The link is wrong, or has expired.")
    run, name, file = path.split("/", 2)  # the server made this path, since it has signed it
    if not (found := service.store.folder(Address.of(run, EXTERNAL, name)) / file).is_file():
        raise NotFound(f"The checkpoint no longer has {file}.")
    return FileResponse(found)


def _signature(service: Service, path: str, expires: int) -> str:
    return hmac.new(service.link_secret, f"{expires}/{path}".encode(), "sha256").hexdigest()


def _run(service: Service, record: RunRecord) -> Json:
    checkpoints = _checkpoints(service, [record.id])

    def latest(kind: str) -> Json | None:
        return next((each for each in checkpoints if each["checkpoint_type"] == TYPES[kind]), None)

    return {
        "training_run_id": record.id,
        "base_model": service.settings.name,
        "model_owner": "lorafit",
        "is_lora": True,
        "lora_rank": record.lora.rank,
        "last_request_time": checkpoints[0]["time"] if checkpoints else record.created,
        "last_checkpoint": latest(STATES),
        "last_sampler_checkpoint": latest(SAMPLERS),
        "user_metadata": record.user_metadata,
    }


def _checkpoints(service: Service, runs: list[str]) -> list[Json]:
    """The newest comes first."""
    found = []
    for address in (each for run in runs for each in service.store.checkpoints(run)):
        with suppress(NotFound, FileNotFoundError):  # it is being deleted
            folder = service.store.folder(address)
            found.append(
                {
                    "checkpoint_id": f"{address.kind}/{address.name}",
                    "checkpoint_type": TYPES[address.kind],
                    "tinker_path": str(address),
                    "base_model": service.settings.name,
                    "time": datetime.fromtimestamp(folder.stat().st_mtime, UTC),
                    "size_bytes": sum(file.stat().st_size for file in folder.rglob("*") if file.is_file()),
                    **service.store.note(address).model_dump(),
                }
            )
    return sorted(found, key=lambda each: each["time"], reverse=True)
