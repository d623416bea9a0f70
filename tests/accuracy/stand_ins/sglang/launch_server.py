"""Misbehaves on request, as real servers do at their worst. Real ones are tested with each engine's plugin."""

import json
import os
import signal
import subprocess
import sys
import time
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

HABITS = os.environ.get("HABITS", "").split()


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        if self.path == "/v1/models" and "compiles-late" in HABITS:
            print("built kernel atom_merge_states (late)")
        self.send_response(200)
        self.end_headers()
        self.wfile.write(json.dumps({"data": [{"id": "model"}]}).encode())
        if self.path == "/v1/models" and "crashes" in HABITS:
            print("CUDA error: an illegal memory access")
            os._exit(1)


signal.signal(signal.SIGTERM, signal.SIG_IGN if "stubborn" in HABITS else signal.SIG_DFL)
idle = [sys.executable, "-c", "import time; time.sleep(600)"]
workers = [subprocess.Popen(idle), subprocess.Popen(idle, start_new_session="stubborn" in HABITS)]
facts = {"arguments": sys.argv[1:], "pids": [os.getpid(), *(worker.pid for worker in workers)]}
Path("server.tmp").write_text(json.dumps(facts))
Path("server.tmp").rename("server.json")
if "dies" in HABITS:
    sys.exit("out of memory \x1b[31m<&>\x00\n```\n# not a heading")
if "hangs" in HABITS:
    time.sleep(600)
if "stock" not in HABITS:
    print("atom serves the MLA layers on Triton interpreter\natom's kernels: portable decode\nbuilt kernel atom_decode")
print("The server is fired up")
HTTPServer((sys.argv[-3], int(sys.argv[-1])), Handler).serve_forever()
