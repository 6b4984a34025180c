import hashlib
import itertools
import socket
import threading
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import numpy as np
import pytest
from huggingface_hub import constants
from models.tiny_backbones import create_tiny_tensors
from safetensors.numpy import save

from ensemble.models.backbones import weights
from ensemble.models.backbones.weights import RELEASES, WeightsUnavailable, fetch_weights
from ensemble.options import TrainOptions
from ensemble.training.model_selection import ModelSelector
from ensemble.training.time_budget.controller import Deadline

TENSORS = create_tiny_tensors("dinov2")
CONTENT = save(TENSORS)
REVISION = RELEASES["dinov2"].revision


def write_weights(path, content=CONTENT):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content)
    return path


@pytest.fixture
def set_hub_port(monkeypatch, tmp_path):
    """Return a function that points the hub client, with an empty cache, at a local port."""
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)

    def set_port(port):
        template = f"http://127.0.0.1:{port}/{{repo_id}}/resolve/{{revision}}/{{filename}}"
        monkeypatch.setattr(constants, "ENDPOINT", f"http://127.0.0.1:{port}")
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)

    return set_port


@pytest.mark.parametrize(
    "relative_path",
    [
        "dinov2.safetensors",
        "model.safetensors",
        "dinov2-small/model.safetensors",
        "facebook/dinov2-small/model.safetensors",
        f"hub/models--facebook--dinov2-small/snapshots/{REVISION}/model.safetensors",
    ],
)
def test_weights_are_found_in_common_directory_layouts(tmp_path, relative_path):
    write_weights(tmp_path / relative_path, save(TENSORS | {"classifier.weight": np.ones(3)}))
    np.testing.assert_equal(fetch_weights("dinov2", tmp_path), TENSORS)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (CONTENT[:-9], "header"),
        (b"version https://git-lfs.github.com/spec/v1", "header"),
        (save(create_tiny_tensors("convnext")), "a different architecture"),
        (save({key: value for key, value in TENSORS.items() if key != "layernorm.bias"}), "layernorm.bias is absent"),
        (save(TENSORS | {"layernorm.bias": np.ones(3)}), r"layernorm.bias is \(3,\), not \(16,\)"),
        (save(TENSORS | {"layernorm.bias": np.full(16, np.nan)}), "not finite"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_invalid_weights_error_names_file_and_cause(tmp_path, content, message):
    write_weights(tmp_path / "dinov2.safetensors", content)
    with pytest.raises(WeightsUnavailable, match=f"dinov2.safetensors as the weights of dinov2: .*{message}"):
        fetch_weights("dinov2", tmp_path)


def test_single_bit_flip_in_published_file_fails_checksum(tmp_path, monkeypatch):
    release = replace(RELEASES["dinov2"], size_bytes=len(CONTENT), sha256=hashlib.sha256(CONTENT).hexdigest())
    monkeypatch.setitem(RELEASES, "dinov2", release)
    write_weights(tmp_path / "dinov2.safetensors", CONTENT[:-4] + bytes([CONTENT[-4] ^ 1]) + CONTENT[-3:])
    with pytest.raises(WeightsUnavailable, match="checksum"):
        fetch_weights("dinov2", tmp_path)


def test_missing_weights_error_includes_download_url(tmp_path):
    with pytest.raises(
        WeightsUnavailable, match=r"no weights of convnext. Save https://\S+ as \S+convnext.safetensors"
    ):
        fetch_weights("convnext", tmp_path)


@pytest.fixture
def hub_server(set_hub_port):
    """A mock hub that records the requested paths and sends the file once `can_send` is set."""
    state = SimpleNamespace(requested_paths=[], can_send=threading.Event())

    class Handler(BaseHTTPRequestHandler):
        def do_HEAD(self):
            state.requested_paths.append(self.path)
            self.send_response(200)
            for header, value in {"X-Repo-Commit": REVISION, "ETag": "abc", "Content-Length": len(CONTENT)}.items():
                self.send_header(header, value)
            self.end_headers()

        def do_GET(self):
            self.do_HEAD()
            state.can_send.wait()
            self.wfile.write(CONTENT)

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        set_hub_port(server.server_port)
        yield state
        state.can_send.set()
        server.shutdown()


def test_weights_are_downloaded_once_at_pinned_revision(hub_server):
    hub_server.can_send.set()
    np.testing.assert_equal(fetch_weights("dinov2"), TENSORS)
    assert hub_server.requested_paths[-1] == f"/facebook/dinov2-small/resolve/{REVISION}/model.safetensors"
    hub_server.requested_paths.clear()
    np.testing.assert_equal(fetch_weights("dinov2"), TENSORS)
    assert not hub_server.requested_paths


@pytest.mark.parametrize("setting", ["HF_HUB_ETAG_TIMEOUT", "HF_HUB_DOWNLOAD_TIMEOUT"])
def test_download_accepts_very_large_client_timeout(hub_server, monkeypatch, setting):
    monkeypatch.setattr(constants, setting, 1_500_000_000)
    hub_server.can_send.set()
    np.testing.assert_equal(fetch_weights("dinov2"), TENSORS)


def test_download_times_out_at_half_of_time_limit_and_continues_in_background(hub_server):
    clock = itertools.chain([0.0], itertools.repeat(29.9))
    selector = ModelSelector(TrainOptions(), None, {}, Deadline(60, lambda: next(clock)))
    assert selector.select_image_size((200, 200, 3), 100) is None
    assert "from scratch" in selector.fallback_reason and "too long for the time limit" in selector.fallback_reason
    hub_server.can_send.set()
    np.testing.assert_equal(fetch_weights("dinov2"), TENSORS)


@pytest.mark.parametrize(("is_listening", "message"), [(False, "refused"), (True, "no response")])
def test_unreachable_or_unresponsive_hub_fails_fast(set_hub_port, monkeypatch, is_listening, message):
    with socket.socket() as server_socket:
        server_socket.bind(("127.0.0.1", 0))
        if is_listening:
            server_socket.listen()
            monkeypatch.setattr(weights, "_CONNECT_TIMEOUT_SECONDS", 0.2)
        set_hub_port(server_socket.getsockname()[1])
        with pytest.raises(
            WeightsUnavailable, match=f"Cannot download facebook/dinov2-small from the hub: .*{message}"
        ):
            fetch_weights("dinov2")
