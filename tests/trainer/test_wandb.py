"""Weights & Biases, with its real client. No test lets it reach beyond this host."""

import http.server
import json
import os
import threading
from unittest import mock

import pytest

from hyper_parallel import get_rank
from tests.trainer.runs import refusal, small_config, train


@pytest.fixture
def server():
    """It stands where api.wandb.ai would, and notes what asks."""
    asked = []

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            asked.append(self.path)
            self.send_error(401)

        do_GET = do_POST

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as own:
        threading.Thread(target=own.serve_forever, args=(0.05,), daemon=True).start()
        yield f"http://127.0.0.1:{own.server_port}", asked
        own.shutdown()


def isolated(function, home, url, mode, *args):
    values = {"MODE": mode, "BASE_URL": url, "ERROR_REPORTING": "false", "X_DISABLE_STATS": "true"}
    values |= {"X_DISABLE_META": "true", "X_DISABLE_MACHINE_INFO": "true"}
    values |= dict.fromkeys(["CONFIG_DIR", "CACHE_DIR", "DATA_DIR"], str(home))
    others = {name: value for name, value in os.environ.items() if not name.startswith("WANDB_")}
    own = {f"WANDB_{name}": value for name, value in values.items()} | {"NETRC": str(home / "netrc")}
    with mock.patch.dict(os.environ, others | own, clear=True):
        try:
            return function(*args)
        finally:
            if get_rank() == 0:
                import wandb

                wandb.teardown()


def records(path):
    """A header, then blocks of 32 KiB. A record's pieces each follow a checksum, their length and their place."""
    from wandb.proto.wandb_internal_pb2 import Record

    content, at, whole = path.read_bytes(), 7, b""
    while at < len(content):
        end = at + 7 + int.from_bytes(content[at + 4 : at + 6], "little")
        whole += content[at + 7 : end]
        if content[at + 6] in (1, 4):  # all of it, or its last piece
            yield Record.FromString(whole)
            whole = b""
        at = end + (-end % 32768 if -end % 32768 < 7 else 0)


def test_a_resumed_run_logs_on_in_the_same_run(on_ranks, first_backend, tmp_path, server):
    logging = {"wandb": True, "wandb_project": "tuning"}
    config = small_config(tmp_path, {"train": {"max_steps": 3, "logging": logging}, "data.eval_ratio": 0.2})
    offline = first_backend, 2, isolated, train, tmp_path, server[0], "offline", config
    rows = on_ranks(*offline, 2) + on_ranks(*offline)
    files = sorted((tmp_path / "run" / "wandb").glob("offline-run-*/*.wandb"))
    found = [record for file in files for record in records(file)]
    runs = [record.run for record in found if record.HasField("run")]
    assert len(files) == 2 and len({(run.run_id, run.project, run.display_name) for run in runs}) == 1
    assert (runs[0].project, runs[0].display_name) == ("tuning", "run")
    assert {item.key: json.loads(item.value_json) for item in runs[0].config.update}["train"]["max_steps"] == 3
    logged = [
        {item.key or item.nested_key[0]: json.loads(item.value_json) for item in record.history.item}
        for record in found
        if record.HasField("history")
    ]
    assert [{k.lstrip("_"): v for k, v in row.items() if k not in ("_runtime", "_timestamp")} for row in logged] == rows
    assert "eval_loss" in rows[-1] and not server[1]


def test_without_a_login_all_ranks_say_so(on_all_ranks, first_backend, tmp_path, server):
    config = small_config(tmp_path, {"train.logging.wandb": True})
    messages = on_all_ranks(first_backend, 2, isolated, refusal, tmp_path, server[0], "online", config)
    assert all("wandb login" in message for message in messages) and not server[1]
