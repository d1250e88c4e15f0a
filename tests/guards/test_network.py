"""Only reads reach a server. Every address here is a mock of this test's, on loopback."""

import asyncio
import socket
import urllib.request

import pytest
from pytest import importorskip

from helpers.guards.guarding import explain_error, guarded


def by_urllib(method, url):
    return urllib.request.urlopen(urllib.request.Request(url, b"x", method=method)).status


def by_requests(method, url):
    return importorskip("requests").request(method, url, data=b"x").status_code


def by_httpx(method, url):
    return importorskip("httpx2").request(method, url, content=b"x").status_code


def by_async_httpx(method, url):
    return asyncio.run(importorskip("httpx2").AsyncClient().request(method, url)).status_code


def by_aiohttp(method, url):
    async def send():
        async with importorskip("aiohttp").ClientSession() as s, s.request(method, url) as answer:
            await answer.json(content_type=None)
            return answer.status

    return asyncio.run(send())


@pytest.mark.parametrize("send", [by_urllib, by_requests, by_httpx, by_async_httpx, by_aiohttp])
def test_only_a_read_is_sent(send, server):
    changes = "POST", "PUT", "DELETE", "PATCH"
    with guarded() as guard:
        url = f"{server.url}/hooks/{'s3cret' * 5}?token=s3cret"
        assert {send(method, url) for method in ("GET", *changes)} == {200}
    assert server.seen == ["GET"]
    assert guard.skipped == [("request", f"{m} {server.url[7:]}/hooks/...") for m in changes]
    send("DELETE", server.url)
    assert server.seen == ["GET", "DELETE"]


def test_a_library_that_we_do_not_know_is_stopped_at_its_socket(server):
    with guarded() as guard, socket.create_connection(server.server_address) as connection:
        with pytest.raises(PermissionError) as caught:
            connection.sendall(b"DELETE /model HTTP/1.1\r\nHost: mock\r\n\r\n")
        assert "no fault in your code" in explain_error(caught.value)
    assert server.seen == [] and guard.skipped == [("request", "DELETE mock/model")]


def test_fsspec_whose_thread_began_earlier(server, tmp_path):
    importorskip("aiohttp")
    files = importorskip("fsspec").filesystem("http")
    (tmp_path / "a").write_text("x")
    assert files.cat_file(f"{server.url}/a") == b"[]"
    with guarded() as guard:
        files.put_file("a", f"{server.url}/a", method="put")
        assert files.cat_file(f"{server.url}/a") == b"[]"
    assert server.seen == ["GET", "GET"] and len(guard.skipped) == 1


def test_the_hubs_client(server):
    api = importorskip("huggingface_hub").HfApi(endpoint=server.url, token="none")
    with guarded() as guard:
        repo = api.create_repo("me/model").repo_id
        api.upload_file(path_or_fileobj=b"x", path_in_repo="a", repo_id=repo)
        api.super_squash_history("me/model")
        api.delete_branch("me/model", branch="old")
        api.delete_tag("me/model", tag="v1")
        api.batch_bucket_files("me/bucket", delete=["a"])
        assert server.seen == [] and len(guard.skipped) == 6
        assert api.get_paths_info("me/model", ["a"]) == []  # A read, though it is a POST.
    assert server.seen == ["POST"]


def test_boto3(server):
    keys = {"aws_access_key_id": "none", "aws_secret_access_key": "none", "region_name": "none"}
    s3 = importorskip("boto3").client("s3", endpoint_url=server.url, **keys)
    with guarded() as guard:
        with open("a", "w") as file:
            file.write("x")
        s3.upload_file("a", "bucket", "a")
        s3.delete_object(Bucket="bucket", Key="a")
        assert s3.get_object(Bucket="bucket", Key="a")["Body"].read() == b"[]"
    assert server.seen == ["GET"]
    assert [what for _, what in guard.skipped] == ["PutObject of s3", "DeleteObject of s3"]


def test_a_crash_on_an_empty_answer_is_laid_to_the_guard(server):
    with guarded():
        with pytest.raises(ValueError) as caught:
            answer = urllib.request.urlopen(server.url, b"x").read()
            int(answer)
        assert "they skipped the request `POST 127.0.0.1" in explain_error(caught.value)
        with pytest.raises(ZeroDivisionError) as caught:
            divmod(1, 0)
        assert explain_error(caught.value) is None
