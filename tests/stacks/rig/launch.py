"""``launch.py SOCKET SCRIPT ...``: has ``warm.py`` run the script on two ranks, and exits as they do."""

import json
import os
import socket
import sys

with socket.socket(socket.AF_UNIX) as launcher:
    launcher.connect(sys.argv[1])
    socket.send_fds(launcher, [b"."], [sys.stdout.fileno()])
    request = {"words": sys.argv[2:], "folder": os.getcwd(), "variables": dict(os.environ)}
    launcher.sendall(json.dumps(request).encode() + b"\n")
    sys.exit(launcher.recv(1) != b"\0")
