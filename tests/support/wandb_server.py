"""As much of a W&B server as the real client needs to log in, run a sweep's trials, log, resume and sync."""

import base64
import gzip
import json
import re
import threading
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

KEY = "0123456789" * 4
ENTITIES = ("me", "team")
HISTORY, SUMMARY = "wandb-history.jsonl", "wandb-summary.json"


@dataclass
class StoredRun:
    fields: dict = field(default_factory=dict)
    files: dict = field(default_factory=lambda: defaultdict(dict))  # each file's lines, by their number
    preempting: bool = False
    state: str = "running"

    @property
    def rows(self):
        return [json.loads(line) for _, line in sorted(self.files[HISTORY].items())]

    @property
    def summary(self):
        return json.loads(self.files[SUMMARY].get(0, "{}"))

    def stream(self, body):
        """Lines go to the offset that the client names, over any that are there."""
        for name, chunk in body.get("files", {}).items():
            self.files[name].update(enumerate(chunk["content"], 0 if name == SUMMARY else chunk["offset"]))
        self.preempting |= body.get("preempting", False)
        if body.get("complete"):
            self.state = "finished" if not body.get("exitcode") else "preempted" if self.preempting else "failed"


class Refused(Exception):
    pass


class WandbServer(ThreadingHTTPServer):
    """Listens on loopback while it is entered.

    Attributes:
        runs: By entity/project/id.
        uploads: The content of each uploaded file, by its path in the run.
        sweep, trials: The sweep's YAML, and the values of each trial that an agent is yet to get, by run id.
        stalled: Requests whose body has one of these words get no answer.
        stalling: Set once there is such a request.
    """

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.runs, self.uploads, self.sweep, self.trials, self.stalled = {}, {}, "", {}, ()
        self.stalling, self.closing = threading.Event(), threading.Event()

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.05,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.closing.set()
        self.shutdown()
        self.server_close()

    def graphql(self, query, variables):
        entity = variables.get("entity") or ENTITIES[0]
        path = f"{entity}/{variables.get('project')}/{variables.get('name')}"
        match re.search(r"(?:query|mutation) (\w+)", query)[1]:
            case "Viewer" | "GetViewer":
                return {"viewer": {"id": "1", "entity": entity, "username": entity, "teams": {"edges": []}}}
            case "RunResumeStatus":
                return {"model": {"bucket": resume_status(self.runs[path]) if path in self.runs else None}}
            case "UpsertBucket":
                return {"upsertBucket": {"bucket": self.upsert(entity, variables.get("id") or path, variables)}}
            case "CreateRunFiles":
                files = [{"name": name, "uploadUrl": f"{self.url}/upload/{name}"} for name in variables["files"]]
                return {"createRunFiles": {"runID": "1", "uploadHeaders": [], "files": files}}
            case "SweepWithRuns":
                return {
                    "project": {
                        "sweep": {"id": "1", "name": variables["sweep"], "config": self.sweep, "runs": {"edges": []}}
                    }
                }
            case "CreateAgent":
                return {"createAgent": {"agent": {"id": "1"}}}
            case "Heartbeat":
                return {"agentHeartbeat": {"agent": {"id": "1"}, "commands": json.dumps(self.next_trial(variables))}}
        return {}

    def upsert(self, entity, path, variables):
        if entity not in ENTITIES:
            raise Refused(f"entity {entity} not found")
        run = self.runs.setdefault(path, StoredRun())
        run.fields |= {key: value for key, value in variables.items() if value is not None}
        entity, project, name = path.split("/")
        return {
            "id": path,
            "name": name,
            "displayName": run.fields.get("displayName"),
            "sweepName": run.fields.get("sweep"),
            "project": {"id": "1", "name": project, "entity": {"id": "1", "name": entity}},
            "historyLineCount": len(run.rows),
        }

    def next_trial(self, variables):
        if json.loads(variables["runState"]) or not self.trials:
            return []
        run_id = next(iter(self.trials))
        values = {key: {"value": value} for key, value in self.trials.pop(run_id).items()}
        return [{"type": "run", "run_id": run_id, "program": "", "args": values}]


def resume_status(run):
    run.preempting = False
    return {
        "summaryMetrics": json.dumps(run.summary),
        "historyLineCount": len(run.rows),
        "historyTail": json.dumps([json.dumps(row) for row in run.rows[-1:]]),
        "eventsLineCount": len(run.files["wandb-events.jsonl"]),
        "eventsTail": "[]",
        "logLineCount": 0,
        "config": run.fields.get("config", "{}"),
        "wandbConfig": '{"t": 1}',
    }


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.read()
        if any(word.encode() in body for word in self.server.stalled):
            self.server.stalling.set()
            self.server.closing.wait()
        elif self.headers["Authorization"] != f"Basic {base64.b64encode(f'api:{KEY}'.encode()).decode()}":
            self.answer({"errors": [{"message": "user is not logged in"}]}, 401)
        elif stream := re.fullmatch("/files/(.+)/file_stream", self.path):
            self.server.runs[stream[1]].stream(json.loads(body))
            self.answer({})
        else:
            request = json.loads(body)
            try:
                self.answer({"data": self.server.graphql(request["query"], request.get("variables") or {})})
            except Refused as error:
                self.answer({"errors": [{"message": str(error)}]}, 404)

    def do_PUT(self):
        self.server.uploads[self.path.removeprefix("/upload/")] = self.read()
        self.answer({})

    def read(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        return gzip.decompress(body) if self.headers["Content-Encoding"] == "gzip" else body

    def answer(self, value, status=200):
        body = json.dumps(value).encode()
        with suppress(ConnectionError):
            self.send_response(status)
            self.send_header("Content-Type", "application/json")
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

    def log_message(self, *_):
        pass
