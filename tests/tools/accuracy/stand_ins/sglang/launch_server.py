"""Misbehaves on request, as real servers do at their worst. Real ones are tested with each engine's plugin."""

import json
import os
import signal
import subprocess
import sys
import time
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

RANK = sys.argv[sys.argv.index("--node-rank") + 1] if "--node-rank" in sys.argv else ""
HABITS = [habit.removeprefix(f"{RANK}:") for habit in os.environ.get("HABITS", "").split()]
KEY = sys.argv[sys.argv.index("--api-key") + 1] if "--api-key" in sys.argv else None
SEEN = set()


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *parts):
        if "no-access-log" not in HABITS:
            super().log_message(*parts)

    def do_POST(self):
        """Answers token 7. Its prefill finds each log-probability 0.01 lower than its decode."""
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        if "waits-for-ranks" in HABITS:
            Path("asked").touch()
            time.sleep(600)
        prompt, count = body["input_ids"], body["sampling_params"]["max_new_tokens"]
        cached = len(prompt) * (body["extra_key"] in SEEN and "no-cache" not in HABITS)
        SEEN.add(body["extra_key"])
        own = -1 - 0.001 * ("stock" in HABITS) - 1e-6 * bool(cached)
        reply = {"output_token_logprobs": [[own, 7]] * count, "input_token_logprobs": [[-1.01, 7]] * len(prompt)}
        self.send_response(200)
        self.end_headers()
        self.wfile.write(json.dumps({"meta_info": reply | {"cached_tokens": cached}}).encode())

    def do_GET(self):
        if KEY and self.path != "/health" and self.headers["Authorization"] != f"Bearer {KEY}":
            return self.send_error(401)
        if self.path == "/v1/models" and "compiles-late" in HABITS:
            print("built kernel atom_merge_states (late)")
        self.send_response(200)
        self.end_headers()
        self.wfile.write(json.dumps({"data": [{"id": sys.argv[2]}]}).encode())
        if self.path == "/v1/models" and "crashes" in HABITS:
            print("CUDA error: an illegal memory access")
            os._exit(1)


signal.signal(signal.SIGTERM, signal.SIG_IGN if "stubborn" in HABITS else signal.SIG_DFL)
idle = [sys.executable, "-c", "import time; time.sleep(600)"]
workers = [subprocess.Popen(idle), subprocess.Popen(idle, start_new_session="stubborn" in HABITS)]
facts = {"arguments": sys.argv[1:], "pids": [os.getpid(), *(worker.pid for worker in workers)]}
if "tells-all" in HABITS:
    print(sys.argv, *os.environ.items(), sep="\n")
Path(f"server{RANK}.tmp").write_text(json.dumps(facts))
Path(f"server{RANK}.tmp").rename(f"server{RANK}.json")
if "dies" in HABITS:
    sys.exit("out of memory \x1b[31m<&>\x00\n```\n# not a heading")
if "hangs" in HABITS:
    time.sleep(600)
if "stock" not in HABITS:
    print("atom serves the MLA layers on Triton interpreter\natom's kernels: portable decode\nbuilt kernel atom_decode")
print("The server is fired up")
if "dies-when-asked" in HABITS:
    while not Path("asked").exists():
        time.sleep(0.05)
    sys.exit("NCCL error")
HTTPServer.request_queue_size = 64
HTTPServer((sys.argv[-3], int(sys.argv[-1])), Handler).serve_forever()
