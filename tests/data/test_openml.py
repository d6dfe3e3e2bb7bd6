"""OpenML, against a mock server on the loopback address."""

import gzip
import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import numpy as np
import pytest

from lusi_engine import LusiError
from lusi_plugins.data.formats import openml
from lusi_plugins.data.table import OpenML

ATTRIBUTES = {"kind": "{a,b}", "size": "real", "day": "date dd/MM/yyyy", "grade": "{1,2}", "key": "real"}
FLAGGED = {"is_target": ("kind", "grade"), "is_row_identifier": ("key",), "is_ignore": ()}
ROWS = "a,1.5,02/01/1970,1,7\n{0 b, 2 03/01/1970, 3 2}\n?,2,?,1,9\n"
ARFF = "@relation r\n" + "".join(f"@attribute {n} {t}\n" for n, t in ATTRIBUTES.items()) + "@data\n" + ROWS


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        content = self.server.pages.get(self.path)
        self.send_response(200 if content else 412)
        content = (content or "").encode()
        if self.server.packs:
            content = gzip.compress(content)
            self.send_header("Content-Encoding", "gzip")
        self.send_header("Content-Length", len(content))
        self.end_headers()
        self.wfile.write(content[:-12] if self.path == self.server.cut else content)

    def log_message(self, *_):
        pass


@pytest.fixture(params=[False, True], ids=["plain", "gzip"])
def server(request, monkeypatch):
    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        address = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setattr(openml, "API", f"{address}/data")
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        checksum = hashlib.md5(ARFF.encode()).hexdigest()
        details = {"id": "5", "version": "1", "url": f"{address}/toy.arff", "md5_checksum": checksum}
        features = [
            {"index": str(index), **{flag: json.dumps(name in names) for flag, names in FLAGGED.items()}}
            for index, name in enumerate(ATTRIBUTES)
        ]
        responses = {
            "/data/list/data_name/toy/limit/2/status/active/": {"data": {"dataset": [{"did": 5}]}},
            "/data/5": {"data_set_description": details},
            "/data/features/5": {"data_features": {"feature": features}},
        }
        server.pages = {"/toy.arff": ARFF} | {
            path: json.dumps(response) for path, response in responses.items()
        }
        server.packs, server.cut = request.param, None
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


def test_a_table_is_read_as_declared_and_cached(server, tmp_path):
    data = OpenML("openml:Toy", cache=tmp_path).load()
    assert (data.target, data.rows.names, len(data.unlabelled)) == ("kind", ["size", "day"], 1)
    np.testing.assert_array_equal(data.rows.values, [[1.5, 86_400], [0, 172_800]])
    server.pages = {}
    other = OpenML("5", cache=tmp_path, target="grade").load()
    assert (other.classes.tolist(), other.rows.names) == (["1", "2"], ["size", "day"])
    with pytest.raises(LusiError, match="Cannot get 'other' from OpenML: there is no such data set"):
        OpenML("other", cache=tmp_path).load()


@pytest.mark.parametrize("page", ["/toy.arff", "/data/features/5"])
def test_a_truncated_download_is_rejected_and_not_cached(page, server, tmp_path):
    server.cut = page
    with pytest.raises(LusiError, match="cut short"):
        OpenML("toy", cache=tmp_path).load()
    server.cut = None
    assert len(OpenML("toy", cache=tmp_path).load()) == 2
