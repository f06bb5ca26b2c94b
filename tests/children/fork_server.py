"""Spares the processes that seetune starts the ten seconds that importing torch and transformers takes.

Such a process hands its streams, arguments and environment to a server that has imported the libraries. A fork of the
server does the work, and the process ends with that fork's exit code. The first process to ask starts the server.
"""

import atexit
import fcntl
import gc
import json
import os
import runpy
import signal
import socket
import subprocess
import sys
import threading
import traceback
from contextlib import suppress
from importlib import import_module
from pathlib import Path

FOLDER = "FORK_SERVER_FOLDER"
"""The variable that names the server's folder. Without it, every process makes its own imports."""
FOR_RANKS = "FORK_SERVER_FOR_RANKS"
"""Ranks are forked only if it is set, because a forked rank is not the process that its launcher sees."""
LIBRARIES = (
    *("peft", "pyarrow.dataset", "pandas", "torch.distributed.fsdp", "torch.distributed.checkpoint"),
    *(f"transformers.models.auto.{part}_auto" for part in ("modeling", "processing")),
    *(f"transformers.models.qwen2_5_vl.{part}_qwen2_5_vl" for part in ("modeling", "processing")),
)


def prepare(folder):
    """Notes the environment that the server is to have. It ends once this process or the folder is gone."""
    Path(folder, "owner").write_text(json.dumps([os.getpid(), dict(os.environ)]))
    os.environ[FOLDER] = str(folder)


def _connect(folder):
    address = str(folder / "socket")
    with (folder / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not Path(address).exists():
            owner, environment = json.loads((folder / "owner").read_text())
            with socket.create_server(address, family=socket.AF_UNIX) as listener, (folder / "log").open("w") as log:
                command = [sys.executable, __file__, str(folder), str(owner)]
                streams = {"stdin": listener, "stdout": log, "stderr": log}
                subprocess.run(command, env=environment, cwd=folder, start_new_session=True, check=True, **streams)
    connection = socket.socket(socket.AF_UNIX)
    connection.connect(address)
    return connection


def hand_over(module, arguments):
    """Has a fork of the server run `python -m module`, and never returns."""
    folder = Path(os.environ[FOLDER])
    try:
        connection = _connect(folder)
        socket.send_fds(connection, [b"."], [0, 1, 2])
        request = [module, arguments, dict(os.environ), str(Path.cwd()), sys.path, os.umask(0)]
        connection.sendall(json.dumps(request).encode() + b"\n")
        code = int(connection.makefile().readline())
    except (OSError, ValueError):
        traceback.print_exc()
        print(f"The fork server failed. See {folder}/log.", file=sys.stderr, flush=True)
        code = 1
    os._exit(code if code >= 0 else 128 - code)


def _run(streams, module, arguments, environment, cwd, path, umask):
    import huggingface_hub

    os.setsid()
    for number, stream in enumerate(streams):
        os.dup2(stream, number)
    os.environ.clear()
    os.environ.update(environment)
    os.chdir(cwd)
    os.umask(umask)
    sys.path[:], sys.argv[1:] = path, arguments
    huggingface_hub.constants.HF_HUB_OFFLINE = environment.get("HF_HUB_OFFLINE") == "1"
    if environment.get("RANK") == "0" and (new_adapter := environment.get("KEEP_NEW_ADAPTER_IN")):  # as in ranks.py
        import_module("watching").keeping_new_adapter(new_adapter)
    code = 0
    try:
        runpy.run_module(module, run_name="__main__", alter_sys=True)
    except SystemExit as ending:
        code = ending.code or 0
    except BaseException:
        code = traceback.format_exc()
    if not isinstance(code, int):
        print(code, file=sys.stderr)
        code = 1
    atexit._run_exitfuncs()
    with suppress(OSError):
        sys.stdout.flush()
    os._exit(code)


def _attend(connection):
    """Runs one request in a further fork, and kills that if the process that asked is gone."""
    _, streams, _, _ = socket.recv_fds(connection, 1, 3)
    request = json.loads(connection.makefile().readline())
    worker = os.fork()
    if worker == 0:
        connection.close()
        _run(streams, *request)

    def kill_when_abandoned():
        with suppress(OSError):
            connection.recv(1)
        os.kill(worker, signal.SIGKILL)

    threading.Thread(target=kill_when_abandoned, daemon=True).start()
    code = os.waitstatus_to_exitcode(os.waitpid(worker, 0)[1])
    connection.sendall(f"{code}\n".encode())


def _serve(folder, owner):
    import psutil

    from seetune.core.outside_code import preload_bitsandbytes

    (folder / "pid").write_text(str(os.getpid()))
    gc.disable()
    if "SIMULATED_CARD" in os.environ:
        import_module("simulated_cuda").install()
    preload_bitsandbytes()
    for library in LIBRARIES:
        import_module(library)
    gc.freeze()
    gc.enable()
    listener = socket.socket(fileno=os.dup(0))
    listener.settimeout(0.2)
    while folder.exists() and psutil.pid_exists(owner):
        with suppress(ChildProcessError):
            os.waitpid(-1, os.WNOHANG)
        with suppress(TimeoutError), listener.accept()[0] as connection:
            if os.fork() == 0:
                try:
                    _attend(connection)
                finally:
                    os._exit(0)
    os._exit(0)


if __name__ == "__main__":
    if os.fork():  # the process that has started it may be killed with all its children
        os._exit(0)
    _serve(Path(sys.argv[1]), int(sys.argv[2]))
