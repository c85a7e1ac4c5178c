"""From the command to the signal that ends it. The Engine has the main thread, and the web server another."""

import gc
import ipaddress
import logging
import os
import resource
import secrets
import shutil
import signal
import socket
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import uvicorn

from lorafit import Engine, InputError, RunError
from lorafit.engine.launch.launcher import Launcher
from lorafit.engine.launch.signals import Interrupted
from lorafit.models.files import model_folder
from lorafit.plan.plan import Plan
from lorafit.runs.fingerprint import model_fingerprint
from lorafit.runs.folder import RunFolder
from lorafit.server.app import make_app
from lorafit.server.service import Service
from lorafit.server.settings import ServerSettings
from lorafit.server.store import Store

log = logging.getLogger(__name__)

KEY_VARIABLE, KEY_PREFIX = "LORAFIT_API_KEY", "tml-"
ASK_SECONDS = 2  # how often the ranks are asked whether another node has had a signal
KEEP_ALIVE_SECONDS = 300
GC_THRESHOLD = 2000  # Python's usual one; a command collects rarely, and a server runs for weeks
ANSWER_SECONDS = 2  # how long a stopping server lets its last answers leave


def serve(
    settings: ServerSettings,
    plan: Plan,
    launcher: Launcher,
    host: str,
    port: int,
    ready: Callable[[str, str | None], None],
) -> None:
    """`ready` gets the URL, and the key if that was made here. A signal ends this with Interrupted."""
    given, folder = _given_key(), RunFolder(plan.settings.output_dir)
    key, store = given or KEY_PREFIX + secrets.token_urlsafe(32), Store(folder.path)
    with _listening(host, port) as listener, folder.locked(), launcher.signals.listening():
        store.open(model_fingerprint(model_folder(plan.settings.model.path, plan.settings.model.revision)))
        with Engine(plan, launcher=launcher) as engine:
            service = Service(engine, settings, store)
            engine.start()
            gc.freeze()
            gc.set_threshold(GC_THRESHOLD)
            with _answering(service, key, listener):
                launcher.signals.can_save = True
                ready(_url(listener), None if given else key)
                try:
                    service.scheduler.run(_stop_check(launcher))
                except Exception:
                    if engine.is_open:
                        _save_open_models(service)
                    raise
                _save_open_models(service)  # first, as the sampler may take long to finish
        shutil.rmtree(store.offloaded, ignore_errors=True)
    raise Interrupted(launcher.signals.received or signal.SIGTERM)


def _given_key() -> str | None:
    key = os.environ.get(KEY_VARIABLE)
    if key and not (key.startswith(KEY_PREFIX) and key != KEY_PREFIX and key.isascii() and key.split() == [key]):
        raise InputError(f"{KEY_VARIABLE}: the SDK needs a key that is {KEY_PREFIX} and then ASCII without spaces")
    return key


def _listening(host: str, port: int) -> socket.socket:
    """The port is taken before the model loads, so that a clash shows at once."""
    try:
        listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        raise InputError(f"--host, --port: cannot listen on {host}:{port}: {error.strerror}") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)  # or each answer would wait 40 ms for an ACK
    if not ipaddress.ip_address(listener.getsockname()[0]).is_loopback:
        log.warning("Other machines can reach %s, and the key travels unencrypted. Use SSH or a TLS proxy.", host)
    most_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))  # each waiting sample holds a connection
    return listener


def _url(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    if ipaddress.ip_address(host).is_unspecified:
        host = socket.gethostname()
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


@contextmanager
def _answering(service: Service, key: str, listener: socket.socket) -> Iterator[None]:
    config = uvicorn.Config(
        make_app(service, key), log_config=None, access_log=False, ws="none", timeout_keep_alive=KEEP_ALIVE_SECONDS
    )
    server = uvicorn.Server(config)
    thread = threading.Thread(target=server.run, args=[[listener]], daemon=True)
    thread.start()
    try:
        yield
    finally:
        service.scheduler.abandon()
        server.should_exit = True
        thread.join(ANSWER_SECONDS)


def _stop_check(launcher: Launcher) -> Callable[[], bool]:
    """Asking the ranks also shows that they have died, and keeps those that wait for a command from timing out."""
    asked = time.monotonic()

    def should_stop() -> bool:
        nonlocal asked
        if time.monotonic() - asked < ASK_SECONDS:
            return launcher.signals.received is not None
        asked = time.monotonic()
        return launcher.told_to_stop()

    return should_stop


def _save_open_models(service: Service) -> None:
    problems = []
    for model in service.training.models.values():
        try:
            service.training.keep(model)
        except (InputError, RunError) as error:  # the others may still be saved
            problems.append(f"{model.id} could not be saved: {error}")
    if problems:
        raise RunError("\n".join(problems))
