"""``warm.py SOCKET MODULE...``: a launcher of two CPU ranks, which imports the libraries once for all its launches.

``launch.py`` is the command that asks it. Each rank is a fork with that command's arguments, environment, folder and
output. As under torchrun, a rank that fails ends the other. Both end with the command, and the launcher with its input.
"""

import gc
import importlib
import importlib.util
import json
import os
import runpy
import select
import signal
import socket
import sys
import traceback

import on_cpu  # noqa: F401

RANKS = 2


def run_startup_hook():
    """Do what Python would have done as it started. The modules that raytrack's hook waits for are imported already."""
    if "RAYTRACK_HOOKS" not in os.environ:
        return
    folder = os.environ["PYTHONPATH"].split(os.pathsep)[0]
    sys.path.insert(1, folder)
    spec = importlib.util.spec_from_file_location("sitecustomize", os.path.join(folder, "sitecustomize.py"))
    hook = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(hook)
    for name, replacements in json.loads(os.environ["RAYTRACK_HOOKS"]).items():
        if name in sys.modules:
            for path, replacement in replacements.items():
                hook._take_over(sys.modules[name], path, replacement)


def run_rank(rank, request, port):
    os.chdir(request["folder"])
    os.environ.clear()
    os.environ.update(request["variables"], MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(RANKS), LOCAL_WORLD_SIZE=str(RANKS))
    sys.argv = request["words"]
    sys.path.insert(0, request["folder"])
    code = 0
    try:
        run_startup_hook()
        runpy.run_path(sys.argv[0], run_name="__main__")
    except SystemExit as leaving:
        code = leaving.code or 0
    except BaseException as error:
        sys.last_value = error
        traceback.print_exc()
        code = 1
    os._exit(code)


def supervise(command):
    _, [output], _, _ = socket.recv_fds(command, 1, 1)
    request = json.loads(command.makefile().readline())
    os.dup2(output, 1)
    os.dup2(output, 2)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    running = set()
    for rank in range(RANKS):
        pid = os.fork()
        if pid == 0:
            command.close()
            run_rank(rank, request, port)
        running.add(pid)
    status = 0
    while running and not status:
        has_ended, _, _ = select.select([command], [], [], 0.02)
        if has_ended:
            break
        pid, status = os.waitpid(-1, os.WNOHANG)
        running.discard(pid)
    for pid in running:
        os.kill(pid, signal.SIGKILL)
        os.waitpid(pid, 0)
    command.sendall(bytes([bool(status)]))


def serve(address, modules):
    gc.disable()
    for module in modules:
        importlib.import_module(module)
    if "deepspeed" in modules:
        importlib.import_module("deepspeed.comm.torch").build_shm_op()
    gc.freeze()
    gc.enable()
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    with socket.create_server(address, family=socket.AF_UNIX) as listener:
        print("ready", flush=True)
        while listener in select.select([listener, sys.stdin], [], [])[0]:
            with listener.accept()[0] as command:
                if os.fork() == 0:
                    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
                    try:
                        supervise(command)
                    finally:
                        os._exit(0)


if __name__ == "__main__":
    serve(sys.argv[1], sys.argv[2:])
    os._exit(0)
