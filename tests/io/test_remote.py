"""http:// and s3:// paths, against a loopback server that also implements the S3 calls for reading."""

import gc
import gzip
import io
import multiprocessing
import os
import pickle
import re
import tempfile
import threading
import traceback
from base64 import b64encode
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit
from xml.sax.saxutils import escape
from zlib import crc32

import numpy as np
import polars as pl
import pyreadstat
import pytest
from support import run_cli_subprocess

import betahat as bh

ROW_COUNT = 20_000
WIDE = pl.DataFrame(np.random.default_rng(0).normal(size=(ROW_COUNT, 20)), ["y", "x", *(f"z{i}" for i in range(18))])
NARROW = WIDE.select("y", "x")
SLOPE, INTERCEPT = np.polyfit(WIDE["x"], WIDE["y"], 1)


class Handler(BaseHTTPRequestHandler):
    def do_HEAD(self):
        self.do_GET()

    def do_GET(self):
        server = self.server
        url = urlsplit(self.path)
        query = parse_qs(url.query)
        if "list-type" in query:
            return self.send_listing(query.get("prefix", [""])[0])
        if url.path == "/redirect":
            return self.send_body(302, b"", {"Location": query["to"][0]})
        is_authorized = server.query in (None, url.query) and server.token in (None, self.headers["Authorization"])
        if not is_authorized or (self.command == "HEAD" and not server.allows_head):
            return self.send_body(403, b"")
        if (body := server.files.get(unquote(url.path).removeprefix("/bucket/"))) is None:
            return self.send_body(404, b"")
        headers = {"ETag": f'"{crc32(body)}"', "Last-Modified": "Wed, 01 Jan 2020 00:00:00 GMT"}
        if not (server.allows_ranges and (match := re.match(r"bytes=(\d*)-(\d*)", self.headers["Range"] or ""))):
            return self.send_body(200, body, headers)
        start = int(match[1]) if match[1] else max(len(body) - int(match[2]), 0)
        stop = min(int(match[2]) + 1, len(body)) if match[1] and match[2] else len(body)
        headers["Content-Range"] = f"bytes {start}-{stop - 1}/{len(body)}"
        return self.send_body(206, body[start:stop], headers)

    def send_listing(self, prefix):
        contents = "".join(
            f"<Contents><Key>{escape(key)}</Key><Size>{len(body)}</Size>"
            "<LastModified>2020-01-01T00:00:00Z</LastModified></Contents>"
            for key, body in sorted(self.server.files.items())
            if key.startswith(prefix)
        )
        self.send_body(200, f"<ListBucketResult>{contents}</ListBucketResult>".encode())

    def send_body(self, status, body, headers=()):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **dict(headers)}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.server.sent_sizes.append(len(body))
            with suppress(ConnectionError):
                self.wfile.write(body[: self.server.byte_limit])

    def log_message(self, *arguments):
        pass


@pytest.fixture(scope="module")
def running_server():
    """One for the module, because Polars caches its client for each bucket."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def server(running_server, monkeypatch, tmp_path):
    """Every address that an S3 client could use is this server, and its credentials are dummies."""
    endpoint = f"http://127.0.0.1:{running_server.server_port}"
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)
    environment = {
        "AWS_ENDPOINT_URL": endpoint,
        "AWS_REGION": "us-east-1",
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_ACCESS_KEY_ID": "dummy",
        "AWS_SECRET_ACCESS_KEY": "dummy",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_METADATA_ENDPOINT": endpoint,
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        "HOME": str(tmp_path),
        "HTTPS_PROXY": endpoint,
        "NO_PROXY": "127.0.0.1",
        "no_proxy": "127.0.0.1",
    }
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    vars(running_server).update(
        url=f"{endpoint}/bucket",
        files={},
        sent_sizes=[],
        allows_ranges=True,
        allows_head=True,
        query=None,
        token=None,
        byte_limit=None,
    )
    return running_server


@pytest.fixture(params=["http", "s3"])
def base_url(request, server):
    return server.url if request.param == "http" else "s3://bucket"


def serialize_frame(frame, suffix):
    if suffix == "csv.gz":
        return gzip.compress(serialize_frame(frame, "csv"), 1)
    if suffix == "dta":
        with tempfile.TemporaryDirectory() as directory:
            pyreadstat.write_dta(frame, path := f"{directory}/a.dta")
            with open(path, "rb") as file:  # noqa: PTH123
                return file.read()
    buffer = io.BytesIO()
    {"csv": frame.write_csv, "parquet": frame.write_parquet, "arrow": frame.write_ipc}[suffix](buffer)
    return buffer.getvalue()


def assert_fits(url, **options):
    fit = bh.ols("y ~ x", url, **options)
    assert (fit.nobs, fit.coef["x"]) == (ROW_COUNT, pytest.approx(SLOPE, rel=1e-9))
    return fit


@pytest.mark.parametrize("suffix", ["parquet", "arrow", "csv", "csv.gz", "dta"])
def test_each_format_loads_streams_and_predicts(server, base_url, suffix):
    server.files[f"é 1.{suffix}"] = serialize_frame(NARROW, suffix)
    url = f"{base_url}/é 1.{suffix}"
    assert bh.read(url).equals(NARROW)
    assert_fits(url, stream=True, vcov="HC1")
    assert "20,000 rows" in str(bh.skim(url))
    fit = pickle.loads(pickle.dumps(assert_fits(url)))
    np.testing.assert_allclose(np.ravel(fit.predict(url)), INTERCEPT + SLOPE * WIDE["x"], atol=1e-12)


@pytest.mark.parametrize("stream", [False, True])
def test_only_the_model_columns_of_parquet_are_fetched(server, base_url, stream):
    server.files["wide.parquet"] = body = serialize_frame(WIDE, "parquet")
    assert_fits(f"{base_url}/wide.parquet", stream=stream)
    assert sum(server.sent_sizes) < len(body) / 2


@pytest.mark.parametrize("suffix", ["csv", "arrow"])
def test_other_formats_are_downloaded_once_and_then_deleted(server, base_url, suffix, tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    server.files[f"a.{suffix}"] = body = serialize_frame(NARROW, suffix)
    assert_fits(f"{base_url}/a.{suffix}", stream=True, vcov="HC1")
    assert sum(server.sent_sizes) < 1.01 * len(body)
    gc.collect()
    assert not [*tmp_path.glob("betahat-*")]


@pytest.mark.parametrize("suffix", ["parquet", "arrow", "csv"])
@pytest.mark.parametrize("feature", ["allows_ranges", "allows_head"])
def test_a_server_without_ranges_or_head(server, suffix, feature):
    setattr(server, feature, False)
    server.files["download"] = serialize_frame(NARROW, suffix)
    assert_fits(f"{server.url}/download", stream=True)


@pytest.mark.parametrize("suffix", ["parquet", "csv"])
def test_a_redirect_is_followed(server, suffix):
    server.files["a"] = serialize_frame(NARROW, suffix)
    assert_fits(server.url.replace("/bucket", "/redirect?to=/bucket/a"))


def test_a_missing_file_is_named(server, base_url):
    with pytest.raises(bh.BetahatError, match=r"absent\.parquet.*(404|Check the path)"):
        bh.read(f"{base_url}/absent.parquet")


def test_an_incomplete_download_is_refused(server):
    server.files["a.csv"] = b"y,x\n" + b"1,2\n" * 100
    server.byte_limit = 204
    with pytest.raises(bh.BetahatError, match="received 204 of 404 bytes"):
        bh.read(f"{server.url}/a.csv")


def test_a_file_that_changes_between_passes_is_refused(server, base_url):
    server.files["a.parquet"] = serialize_frame(NARROW, "parquet")
    fit = assert_fits(f"{base_url}/a.parquet", stream=True)
    server.files["a.parquet"] = serialize_frame(NARROW.reverse(), "parquet")
    with pytest.raises(bh.BetahatError, match=r"changed|damaged"):
        np.asarray(fit.residuals)


@pytest.mark.parametrize("suffix", ["parquet", "csv"])
@pytest.mark.parametrize("user_info", ["", "user:SECRET%402@"])
def test_credentials_are_sent_but_never_shown(server, suffix, user_info, tmp_path):
    server.query = "signature=SECRET%2F1&list=[a]*"
    server.token = "Basic " + b64encode(b"user:SECRET@2").decode() if user_info else None
    server.files[f"a.{suffix}"] = serialize_frame(NARROW, suffix)
    url = f"{server.url}/a.{suffix}?{server.query}".replace("://", f"://{user_info}")
    fit = assert_fits(url)
    fit.save(tmp_path / "fit.json")
    outputs = [str(fit), str(fit.notes), str(bh.skim(url)), (tmp_path / "fit.json").read_text()]
    streamed = assert_fits(url, stream=True)
    server.files["damaged.parquet"] = b"PAR1" + bytes(100_000)
    del server.files[f"a.{suffix}"]
    for failing_url in [
        url,
        url.replace(f"a.{suffix}", "damaged.parquet"),
        server.url.replace("://", "://user:SECRET/2@"),
        url.replace("http", "unknown"),
        "s3://user:SECRET/2@bucket/a.csv",
    ]:
        with pytest.raises(bh.BetahatError) as caught:
            bh.ols("y ~ x", failing_url)
        outputs += traceback.format_exception(caught.value)
    if suffix == "parquet" and not user_info:
        with pytest.raises(bh.BetahatError) as caught:
            np.asarray(streamed.residuals)
        outputs += traceback.format_exception(caught.value)
    assert not re.search(r"SECRET(?!_ACCESS_KEY)", "".join(outputs))


@pytest.mark.parametrize("suffix", ["parquet", "csv"])
@pytest.mark.parametrize("path", ["data", "data/", "data/*/part.*", "data/**/p?rt.*"])
def test_s3_directories_and_globs(server, suffix, path):
    content = serialize_frame(NARROW.head(10), suffix)
    server.files |= {f"data/id={key}/part.{suffix}": content for key in ("007", "7", "a%2Fb")}
    server.files |= {"data/": b"", "data/id=7/": b"", "data/_SUCCESS": b"", f"database/part.{suffix}": content}
    assert bh.read(f"s3://bucket/{path}")["id"].to_list() == ["007"] * 10 + ["7"] * 10 + ["a/b"] * 10


@pytest.mark.parametrize("path", ["", "table", "table/year=2020", "table/*/*.parquet"])
def test_a_delta_table_on_s3_is_refused(server, path):
    server.files["table/year=2020/a.parquet"] = serialize_frame(NARROW, "parquet")
    server.files["table/_delta_log/0.json"] = b"{}"
    with pytest.raises(bh.BetahatError, match="Delta"):
        bh.read(f"s3://bucket/{path}")


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("suffix", ["parquet", "csv"])
def test_a_forked_process_reads_urls(server, base_url, suffix):
    server.files[f"a.{suffix}"] = serialize_frame(NARROW, suffix)
    assert_fits(url := f"{base_url}/a.{suffix}")
    with multiprocessing.get_context("fork").Pool(1) as pool:
        assert pool.apply_async(assert_fits, [url]).get(timeout=20).nobs == ROW_COUNT


def test_the_command_line_reads_urls(server, base_url):
    server.files["a.parquet"] = serialize_frame(NARROW, "parquet")
    process = run_cli_subprocess("fit", "y ~ x", f"{base_url}/a.parquet")
    assert (process.returncode, process.stderr) == (0, "")
    assert "20,000" in process.stdout


@pytest.mark.parametrize("suffix", ["parquet", "csv"])
def test_dask_workers_read_urls(server, base_url, suffix):
    from distributed import Client

    server.files[f"a.{suffix}"] = serialize_frame(NARROW, suffix)
    with Client(processes=False, n_workers=1, dashboard_address=None, host="127.0.0.1", protocol="tcp") as client:
        assert_fits(f"{base_url}/a.{suffix}", client=client)
