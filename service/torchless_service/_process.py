"""The processes of `torchless serve`: uvicorn, its workers, and how they start and stop."""

import asyncio
import dataclasses
import functools
import gc
import logging
import multiprocessing
import os
import signal
import ssl
import tempfile
from collections.abc import Callable, Coroutine
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

import uvicorn
from fastapi import FastAPI
from uvicorn.config import STARTUP_FAILURE
from uvicorn.supervisors import Multiprocess

import torchless
from torchless_service import _grpc
from torchless_service._host import heap, logs
from torchless_service._host.metric_files import reserve_metric_files
from torchless_service._host.metrics import FOLDER_VARIABLE
from torchless_service._host.settings import Settings, is_loopback
from torchless_service._http.app import create_app
from torchless_service._http.connections import bounded_protocol
from torchless_service._models.store import Store
from torchless_service._server import Server
from torchless_service._tasks.handlers.plugins import handlers_of


def run_server(settings: Settings) -> None:
    """Returns after SIGTERM or SIGINT. Raises if the server could not start."""
    if settings.state_dir:
        Store(settings.state_dir)  # here, where a fault in it is a message and not a traceback
    handlers_of(settings.plugins)  # likewise
    if settings.grpc_port:
        _grpc.require_usable(settings)
    if settings.workers == 1:
        _serve_in_this_process(settings)
    else:
        _serve_with_workers(settings)


def _serve_in_this_process(settings: Settings) -> None:
    process = _ServingProcess(settings)
    server = uvicorn.Server(_config(settings, process.create_app))
    signal.signal(signal.SIGTERM, lambda *_: None)  # uvicorn raises it again at the end, which is no failure
    with suppress(KeyboardInterrupt):
        server.run()
    if process.failure:
        raise process.failure


def _serve_with_workers(settings: Settings) -> None:
    """The workers agree on their handles through the state directory, or through a temporary one."""
    with tempfile.TemporaryDirectory(prefix="torchless-") as scratch, ExitStack() as copies:
        metrics_folder = Path(scratch, "metrics")
        metrics_folder.mkdir()
        os.environ[FOLDER_VARIABLE] = str(metrics_folder)
        state_dir = settings.state_dir or Path(scratch, "state")
        store = Store(state_dir)
        earlier_records = _record_ids(store)
        snapshots = {
            handle: {number: store.stage(handle, source, copies)[1] for number, source in versions.items()}
            for handle, versions in settings.programs.items()
        }
        shared = dataclasses.replace(
            settings, state_dir=state_dir, snapshots=snapshots, earlier_records=earlier_records
        )
        config = _config(shared, functools.partial(_worker_app, shared))
        supervisor = _Supervisor(config, [config.bind_socket()])
        supervisor.run()
    if any(worker.exitcode == STARTUP_FAILURE for worker in supervisor.processes):
        raise torchless.LoadError("a worker could not start; the log above says why")


class _Supervisor(Multiprocess):
    def keep_subprocess_alive(self) -> None:
        for worker in self.processes:
            worker.child_conn.close()  # or else a worker that died during a ping would be waited for, as if busy
        super().keep_subprocess_alive()


def _record_ids(store: Store) -> frozenset[str]:
    return frozenset(record.id for handle in store.handles() for record in store.read(handle).versions.values())


def _worker_app(settings: Settings) -> FastAPI:
    reserve_metric_files()
    return _ServingProcess(settings).create_app()


def _config(settings: Settings, factory: Callable[[], FastAPI]) -> uvicorn.Config:
    config = uvicorn.Config(
        factory,
        settings.host,
        settings.port,
        factory=True,
        workers=settings.workers,
        http=bounded_protocol(settings),
        ws="none",
        lifespan="on",
        log_config=logs.log_config(settings.log_format),
        access_log=False,
        proxy_headers=False,
        server_header=False,
        timeout_keep_alive=75,  # longer than load balancers keep an idle connection, or they would meet closed ones
        timeout_lame_duck=settings.drain_delay_s,
        timeout_graceful_shutdown=settings.drain_timeout_s,
        timeout_worker_healthcheck=int(settings.load_timeout_s) + 5,  # making a session holds the GIL
        ssl_certfile=settings.ssl_certfile,
        ssl_keyfile=settings.ssl_keyfile,
        ssl_keyfile_password=settings.ssl_keyfile_password,
        ssl_ca_certs=settings.ssl_ca_certs,
        ssl_cert_reqs=ssl.CERT_REQUIRED if settings.ssl_ca_certs else ssl.CERT_NONE,
    )
    if not (is_loopback(settings.host) or settings.api_key):
        logs.log("Anyone who can reach the port can call the modules; see --api-key", logging.WARNING)
    return config


class _ServingProcess:
    """Loads the first programs of one process, and drains it on SIGTERM."""

    failure: Exception | None = None

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._tasks: set[asyncio.Task[None]] = set()

    def create_app(self) -> FastAPI:
        heap.keep_room_for_bodies()
        if self._settings.threads is None:
            torchless.share_cpus()
        return create_app(self._settings, self._start)

    async def _start(self, server: Server) -> None:
        gc.freeze()  # the collection after each unload then has little to look through
        server.loader.budget.take_process()
        self._server = server
        loop = asyncio.get_running_loop()
        self._stop_uvicorn: Any = signal.getsignal(signal.SIGTERM)
        signal.signal(signal.SIGTERM, lambda *_: loop.call_soon_threadsafe(self._begin_draining))
        supervisor = multiprocessing.parent_process()
        if supervisor is None:
            self._spawn(self._load())
            return
        loop.add_reader(supervisor.sentinel, self._on_supervisor_exit, supervisor.sentinel)
        await self._load()  # workers share a socket, so this one takes no request until it can answer as they do
        if self.failure:
            logs.log("Cannot start", logging.ERROR, reason=self.failure)
            logs.flush()
            os._exit(STARTUP_FAILURE)

    async def _load(self) -> None:
        try:
            await self._server.registry.start()
        except (torchless.Error, OSError) as error:
            if not self._server.draining:
                self.failure = error
                self._stop_uvicorn(signal.SIGTERM, None)
        else:
            logs.log("Ready", modules=len(self._server.registry.main_modules()))

    def _on_supervisor_exit(self, sentinel: int) -> None:
        asyncio.get_running_loop().remove_reader(sentinel)
        self._begin_draining()

    def _begin_draining(self) -> None:
        if not self._server.draining:
            self._server.draining = True
            self._spawn(self._drain())

    async def _drain(self) -> None:
        """The server reports unready but answers until the calls in progress are done. Then uvicorn closes the port."""
        logs.log("Draining")
        timeout_s = self._settings.drain_timeout_s
        close_after_s = 0 if self._server.registry.starting() else timeout_s + self._settings.drain_delay_s
        asyncio.get_running_loop().call_later(close_after_s, self._server.close)
        await self._server.scheduler.drain(timeout_s)
        self._stop_uvicorn(signal.SIGTERM, None)

    def _spawn(self, work: Coroutine[None, None, None]) -> None:
        self._tasks.add(asyncio.create_task(work))
