"""Both backs of the store keep one contract. The S3 server is a real one."""

import multiprocessing
import os
import socket
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from uuid import uuid4

import pytest

from compiler.errors import InputError
from tests.worker.services import PATIENCE
from worker import s3_store
from worker.s3_store import S3Store
from worker.store import STORE, FolderStore, open_store, require_store


@pytest.fixture(params=["folder", "s3"])
def store(request, tmp_path, monkeypatch):
    monkeypatch.delenv(STORE, raising=False)
    if request.param == "s3":
        request.getfixturevalue("s3_variables")
        monkeypatch.setenv(STORE, f"s3://microkiln/{uuid4().hex}/")
    store = open_store(tmp_path)
    assert isinstance(store, S3Store if request.param == "s3" else FolderStore)
    return store


def test_bytes_are_put_replaced_and_deleted(store):
    assert store.get("a/b") is None
    for data in (os.urandom(5 * 2**20), b""):
        store.put("a/b", data)
        assert store.get("a/b") == data
    store.delete("a/b")
    store.delete("a/b")
    assert store.get("a/b") is None


def test_keys_are_listed_by_prefix_with_their_times(store):
    store.check()
    for key in ("jobs/1/x", "jobs/12/y", "jobs/2/z", "uploads/u"):
        store.put(key, b"data")
    assert dict(store.list("jobs/1")).keys() == {"jobs/1/x", "jobs/12/y"}
    assert dict(store.list("jobs/1/")).keys() == {"jobs/1/x"}
    assert list(store.list("models/")) == []
    times = dict(store.list(""))
    assert len(times) == 4
    assert all(abs(modified - time.time()) < 1000 for modified in times.values())  # no time zone's worth


def _churn(store, name):
    for round_number in range(10):
        data = f"{name} {round_number}".encode()
        store.put(f"shared/{name}", data)
        assert store.get(f"shared/{name}") == data
        store.delete(f"shared/{name}")
    store.put(f"done/{name}", b"")


def test_threads_and_forked_children_share_a_store_that_is_in_use(store):
    store.check()
    children = [multiprocessing.get_context("fork").Process(target=_churn, args=(store, name)) for name in "ab"]
    for child in children:
        child.start()
    with ThreadPoolExecutor() as threads:
        list(threads.map(_churn, [store] * 2, "cd"))
    for child in children:
        child.join(PATIENCE)
        child.kill()
    assert sorted(key for key, _ in store.list("")) == ["done/a", "done/b", "done/c", "done/d"]


def test_a_folder_keeps_no_empty_folders_and_no_abandoned_drafts(tmp_path):
    store = FolderStore(tmp_path)
    store.put("jobs/1/x", b"")
    store.put("uploads/u", b"")
    fresh, abandoned = tmp_path / "uploads" / ".v.1", tmp_path / "uploads" / ".w.2"
    fresh.touch()
    abandoned.touch()
    os.utime(abandoned, (0, 0))
    store.delete("jobs/1/x")
    assert dict(store.list("")).keys() == {"uploads/u"}
    assert sorted(path.name for path in tmp_path.rglob("*")) == [".v.1", "u", "uploads"]


def test_a_folder_that_cannot_be_written_is_refused_at_the_start(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(InputError, match="Cannot use the store: Not a directory"):
        require_store(FolderStore(tmp_path / "file" / "store"))


def test_prefixes_keep_two_services_apart_in_one_bucket(s3_variables):
    one, other = S3Store("s3://microkiln/team"), S3Store("s3://microkiln/team2")
    other.put("k", b"secret")
    assert (one.get("k"), list(one.list(""))) == (None, [])


def test_a_listing_goes_on_past_its_first_page(s3_variables):
    store = S3Store("s3://microkiln/pages")
    for key in "abcde":
        store.put(key, b"")
    with store._client() as s3:
        s3.meta.events.register("provide-client-params.s3.ListObjectsV2", lambda params, **_: params.update(MaxKeys=2))
    assert [key for key, _ in store.list("")] == list("abcde")


def refusal(url="s3://microkiln"):
    with pytest.raises(InputError) as caught:
        require_store(S3Store(url))
    return caught.value.message


def test_a_missing_bucket_is_an_error_and_not_a_missing_key(s3_variables):
    assert "bucket absent does not exist. Create it" in refusal("s3://absent")
    with pytest.raises(OSError, match="does not exist"):
        S3Store("s3://absent").get("key")


def test_wrong_and_missing_credentials_are_named(s3_variables, monkeypatch):
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "not-the-secret")
    message = refusal()
    assert "refuses access (SignatureDoesNotMatch). Check AWS_ACCESS_KEY_ID" in message
    assert "not-the-secret" not in message
    monkeypatch.setattr("botocore.session.Session.get_credentials", lambda session: None)
    assert "no credentials for S3. Set AWS_ACCESS_KEY_ID" in refusal()


def test_a_service_that_never_answers_is_given_up_on(s3_variables, monkeypatch):
    monkeypatch.setattr(s3_store, "_SILENCE_SECONDS", 0.05)
    monkeypatch.setattr(s3_store, "_TRIES", 1)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{silent.getsockname()[1]}")
        assert "does not answer (ReadTimeoutError). Start it, or correct AWS_ENDPOINT_URL" in refusal()
    monkeypatch.setenv("AWS_ENDPOINT_URL", "no scheme")
    assert "Check AWS_ENDPOINT_URL" in refusal()


@pytest.mark.parametrize("url", ["bucket", "s3://", "gs://bucket", "s3://key:hunter2@bucket", "s3://bucket?x=1"])
def test_a_wrong_address_is_refused_and_not_shown(url):
    assert refusal(url).startswith("MICROKILN_STORE is not of the form s3://BUCKET/PREFIX.")


def test_a_missing_extra_is_named(monkeypatch):
    s3_store._service_descriptions.cache_clear()
    monkeypatch.setitem(sys.modules, "boto3", None)
    assert "microkiln[s3]" in refusal()
