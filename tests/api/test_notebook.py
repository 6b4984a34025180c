"""Notebook output, tested with a Jupyter kernel on local sockets."""

import os
import re

from jupyter_client.manager import KernelManager
from support import ENVIRONMENT


def test_progress_updates_one_display_and_results_render_as_tables(working_directory, digits_path):
    cells = [
        f"import ensemble; data = {digits_path!r}\n"
        "trained = ensemble.train(data, model='softmax', members=2, steps=40, save_every=10)",
        "trained",
        "trained.result",
    ]
    kernel = KernelManager(ip="127.0.0.1")
    kernel.start_kernel(env=os.environ | ENVIRONMENT | {"IPYTHONDIR": str(working_directory)})
    client, cell_messages = kernel.client(), [[] for _ in cells]
    try:
        client.start_channels()
        client.wait_for_ready(timeout=120)
        for cell, messages in zip(cells, cell_messages, strict=True):
            assert client.execute_interactive(cell, output_hook=messages.append)["content"]["status"] == "ok"
    finally:
        client.stop_channels()
        kernel.shutdown_kernel(now=True)

    def get_html_outputs(cell, message_type):
        return [
            message["content"]["data"].get("text/html", "")
            for message in cell_messages[cell]
            if message["msg_type"] == message_type
        ]

    assert sum("Checkpoint" in page for page in get_html_outputs(0, "display_data")) == 1
    *updates, last = get_html_outputs(0, "update_display_data")
    assert "Checkpoint" in updates[-1] and not last
    assert not [message for message in cell_messages[0] if message["msg_type"] == "stream"], (
        "no warning, and no line for each save"
    )
    assert get_html_outputs(1, "execute_result")[0].count("<td>softmax</td>") == 2
    assert re.search(r"<td>Ensemble</td><td>\d+\.\d\d%</td>", get_html_outputs(2, "execute_result")[0])
