"""Speaks both engines' streaming protocols at a set pace, and writes down each request."""

import json
import sys
import time
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

CONTEXT = 400


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *parts):
        pass

    def reply(self, body, status=200):
        self.send_response(status)
        self.end_headers()
        self.wfile.write(json.dumps(body).encode())

    def is_admitted(self):
        admitted = not self.server.key or self.headers["Authorization"] == f"Bearer {self.server.key}"
        return admitted or self.path == "/health" or self.reply({}, 401)

    def do_GET(self):
        if self.is_admitted():
            self.reply({"data": [{"id": "tiny", "owned_by": self.server.engine, "max_model_len": CONTEXT}]})

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        if not self.is_admitted():
            return
        if self.path == "/tokenize":
            return self.reply({"tokens": list(map(ord, body.get("prompt") or body["messages"][0]["content"]))})
        prompt = body.get("prompt") or body["input_ids"]
        count = body.get("max_tokens") or body["sampling_params"]["max_new_tokens"]
        if len(prompt) + count > CONTEXT:
            return self.reply({}, 400)
        if not body.get("stream"):
            values = [self.server.log_probability] * count
            choice = {"token_ids": [7] * count, "logprobs": {"token_logprobs": values}}
            return self.reply({"choices": [choice], "meta_info": {"output_token_logprobs": [[v, 7] for v in values]}})
        salt = body.get("cache_salt") or body["extra_key"]
        self.server.note({"gap_s": self.server.gap_s, "salt": salt, "prompt": prompt, "count": count})
        self.send_response(200)
        self.end_headers()
        with suppress(ConnectionError):
            for done in range(1, min(count, self.server.most_tokens) + 1):
                time.sleep(self.server.gap_s)
                chunk = {"choices": [{"text": " 7"}], "text": " 7" * done, "meta_info": {"completion_tokens": done}}
                self.wfile.write(f"data: {json.dumps(chunk)}\n\n".encode())
            if self.path != "/generate":
                self.wfile.write(f"data: {json.dumps({'usage': {'completion_tokens': done}})}\n\n".encode())
            self.wfile.write(b"data: [DONE]\n\n")


class TinyServer(ThreadingHTTPServer):
    request_queue_size, most_tokens = 64, CONTEXT

    def __init__(self, engine, gap_s, log_probability, key, note, port=0):
        super().__init__(("127.0.0.1", port), Handler)
        self.engine, self.gap_s, self.log_probability, self.key, self.note = engine, gap_s, log_probability, key, note
        self.url = f"http://127.0.0.1:{self.server_port}"


if __name__ == "__main__":  # in place of `vllm serve`
    flags = dict(zip(sys.argv[1:], sys.argv[2:], strict=False))
    print(sys.argv)
    if is_atom := flags.get("--attention-backend") == "atom":
        if "--refused" in flags:
            sys.exit("atom cannot serve this")
        print("atom's kernels: portable decode")
    pace = (0.002, -1.25) if is_atom else (0.03, -1.0)
    TinyServer("vllm", *pace, flags.get("--api-key"), lambda _: None, int(flags["--port"])).serve_forever()
