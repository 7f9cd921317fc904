"""The launcher inside a container: handoff.py SOCKET PORT,PORT PROGRAM [ARGUMENT...]."""

import glob
import os
import socket
import sys

listeners = [socket.create_server(("127.0.0.1", int(port))) for port in sys.argv[2].split(",")]
ipc_tables = [open(path) for path in glob.glob("/proc/sysvipc/*")]
with socket.socket(socket.AF_UNIX) as daemon:
    daemon.connect(sys.argv[1])
    socket.send_fds(daemon, [b"\0"], [handle.fileno() for handle in listeners + ipc_tables])
os.execvp(sys.argv[3], sys.argv[3:])
