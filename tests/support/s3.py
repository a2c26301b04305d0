"""A real S3 server, SeaweedFS, in a network namespace that has only loopback. Its clients are run in there too."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.commands import LOCKSTEP, run, wait_until

KEY, SECRET = "made-up-key-7f3a", "made-up-secret-91c4e0"
_CLIENT = {
    "AWS_ACCESS_KEY_ID": KEY,
    "AWS_SECRET_ACCESS_KEY": SECRET,
    "AWS_ENDPOINT_URL": "http://127.0.0.1:8333",
    "AWS_DEFAULT_REGION": "us-east-1",
    "AWS_EC2_METADATA_DISABLED": "true",
    "AWS_CONFIG_FILE": os.devnull,
    "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
    "AWS_MAX_ATTEMPTS": "1",
}


class S3:
    def __init__(self, folder):
        self._weed = os.environ.get("LOCKSTEP_WEED") or shutil.which("weed")
        if not self._weed or os.geteuid() or not shutil.which("ip"):
            reason = "the S3 test needs root, iproute2, and SeaweedFS's weed on the PATH or in LOCKSTEP_WEED"
            (pytest.fail if os.environ.get("LOCKSTEP_WEED") else pytest.skip)(reason)
        self._folder = folder
        user = {"name": "test", "credentials": [{"accessKey": KEY, "secretKey": SECRET}]}
        user["actions"] = ["Admin", "Read", "Write", "List"]
        (folder / "users.json").write_text(json.dumps({"identities": [user]}))
        command = ["unshare", "--net", "bash", "-c", "ip link set lo up && echo up && read -r"]
        self._namespace = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
        assert self._namespace.stdout.readline() == "up\n"
        self.enter = ["nsenter", f"--net=/proc/{self._namespace.pid}/ns/net"]
        self.environment = {name: value for name, value in os.environ.items() if not name.startswith("AWS_")} | _CLIENT
        self.start()

    def start(self):
        options = ["-ip=127.0.0.1", f"-dir={self._folder}", "-master.telemetry=false", "-master.volumeSizeLimitMB=256"]
        options += ["-volume.max=100", "-s3", f"-s3.config={self._folder / 'users.json'}"]
        with Path(self._folder, "log").open("a") as log:
            self._server = subprocess.Popen([*self.enter, self._weed, "server", *options], stdout=log, stderr=log)
        probe = "s3.makedirs('bucket', exist_ok=True); s3.pipe_file('bucket/probe', b'x' * 9999)"
        wait_until(
            lambda: subprocess.run(self._python(probe), env=self.environment, capture_output=True).returncode == 0
        )

    def kill(self):
        self._server.kill()
        self._server.wait()

    def close(self):
        self.kill()
        self._namespace.communicate("\n")

    def _python(self, code):
        return [*self.enter, sys.executable, "-c", f"import json, s3fs; s3 = s3fs.S3FileSystem(); {code}"]

    def files(self, path):
        return json.loads(run(*self._python(f"print(json.dumps(s3.find({path!r})))"), env=self.environment))

    def download(self, path, target):
        run(*self._python(f"s3.get({path!r}, {target!r}, recursive=True)"), env=self.environment)

    def lockstep(self, *arguments, **options):
        return run(*self.enter, LOCKSTEP, *arguments, env=self.environment, **options)
