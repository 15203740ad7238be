"""Folders and buckets as state backends."""

import json
import sys
import time
import traceback
from unittest.mock import Mock

import pytest

from meltano_dagster.errors import ConfigurationError, StorageError
from tests.storage.places import ID, Place, marks

AZURE = {"uri": "azure://container/state", "azure": {"connection_string": "AccountKey=s3cret"}}


def write(place, name, content):
    path = place.root / "state" / ID / name
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content)
    return path


@pytest.fixture
def libraries(monkeypatch):
    """Stands in for the libraries of the services that cannot run here."""
    library = Mock()
    for file_system in (library.GCSFileSystem, library.AzureBlobFileSystem):
        file_system.return_value.find.return_value = []
    for name in ("gcsfs", "adlfs"):
        monkeypatch.setitem(sys.modules, name, library)
    return library


def test_the_partial_half_is_read_over_the_completed_one_and_then_folded_in(folder):
    halves = {
        "completed": {"singer_state": marks(users=7, orders=7)},
        "partial": {"singer_state": marks(users=8)},
    }
    path = write(folder, "state.json", json.dumps(halves).encode("utf-8-sig"))
    with folder.session() as session:
        assert session.state == marks(users=8, orders=7)
        session.checkpoint(marks(orders=9))
    assert json.loads(path.read_text()) == {
        "completed": {"singer_state": marks(users=8, orders=9)},
        "partial": {},
    }
    assert list(path.parent.iterdir()) == [path]


@pytest.mark.parametrize("content", [b"", b'{"completed": {', b"\xff", b'{"singer_state": {}}'])
def test_a_damaged_file_stops_the_run_and_stays(folder, content):
    path = write(folder, "state.json", content)
    with pytest.raises(StorageError, match=f"'{ID}' .* is damaged"):
        folder.run(marks(users=1))
    assert path.read_bytes() == content
    folder.states.clear(ID)
    assert not path.parent.exists()


@pytest.mark.parametrize("content", ["{now}", "", "99999999999"])
def test_a_lock_file_is_honoured_until_it_expires(folder, content):
    folder.backend.update(lock_timeout_seconds=0.3, lock_retry_seconds=0.02)
    taken_at = time.time()
    write(folder, "lock", content.format(now=taken_at).encode())
    folder.seed(users=1)
    assert folder.states.history(ID)[0].time.timestamp() > taken_at + 0.3


@pytest.mark.slow
def test_s3_takes_credentials_from_the_uri_and_waits_for_a_lock(tmp_path, bucket, s3_settings):
    import boto3

    client = boto3.client("s3", region_name="us-east-1", **s3_settings)
    backend = {
        "uri": f"s3://testing:s3/s3cret+word@{bucket}/state/",
        "s3": {"endpoint_url": s3_settings["endpoint_url"]},
        "lock_timeout_seconds": 2,
        "lock_retry_seconds": 0.1,
    }
    place = Place(tmp_path, backend=backend)
    client.put_object(Bucket=bucket, Key=f"state/{ID}/lock", Body=str(taken_at := time.time()))
    place.seed(users=1)
    assert place.states.history(ID)[0].time.timestamp() > taken_at + 2
    keys = [item["Key"] for item in client.list_objects_v2(Bucket=bucket)["Contents"]]
    assert keys == [f"state/{ID}/state.json"]


@pytest.mark.slow
def test_a_missing_bucket_is_not_taken_for_missing_state(tmp_path, s3_settings):
    place = Place(tmp_path, backend={"uri": "s3://key:s3cret@absent/state", "s3": s3_settings})
    for use in (place.stored, lambda: place.run({}), lambda: place.run({}, save=False)):
        with pytest.raises(StorageError, match=r"s3://absent/state .* does not exist") as raised:
            use()
        assert "s3cret" not in str(raised.value)


@pytest.mark.parametrize(
    ("backend", "module"),
    [({"uri": "s3://bucket"}, "s3fs"), ({"uri": "gs://bucket"}, "gcsfs"), (AZURE, "adlfs")],
)
def test_a_missing_extra_gives_its_install_command(tmp_path, monkeypatch, backend, module):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(ConfigurationError, match=f"pip install {module}$"):
        Place(tmp_path, backend=backend).states.ids()


@pytest.mark.parametrize(
    ("backend", "options"),
    [
        ({"uri": "gs://b"}, {"token": "google_default"}),
        ({"uri": "gs://b", "gcs": {"application_credentials": __file__}}, {"token": __file__}),
        (
            {"uri": "gs://b", "gcs": {"application_credentials_json": '{"a": 1}'}},
            {"token": {"a": 1}},
        ),
        (AZURE, {"connection_string": "AccountKey=s3cret"}),
        (
            {"uri": "azure://c", "azure": {"storage_account_url": "https://acme.blob.invalid/"}},
            {"account_name": "acme", "account_host": "acme.blob.invalid", "anon": False},
        ),
    ],
)
def test_meltanos_settings_reach_the_library(tmp_path, libraries, backend, options):
    Place(tmp_path, backend=backend).states.ids()
    assert options.items() <= libraries.mock_calls[0].kwargs.items()


def test_a_secret_in_the_librarys_error_is_masked(tmp_path, libraries):
    libraries.AzureBlobFileSystem.side_effect = ValueError("cannot parse AccountKey=s3cret")
    with pytest.raises(StorageError, match="cannot parse") as raised:
        Place(tmp_path, backend=AZURE).states.ids()
    assert "s3cret" not in "".join(traceback.format_exception(raised.value))


def test_an_id_that_the_library_would_cut_short_is_refused(tmp_path, libraries):
    with pytest.raises(ConfigurationError, match="has '#'"):
        Place(tmp_path, backend=AZURE).states.get("a#b")


@pytest.mark.parametrize(
    ("backend", "message"),
    [
        ({"uri": "ftp://me:s3cret@127.0.0.1/state"}, "unknown scheme 'ftp'"),
        ({"uri": "state"}, "is not a URI"),
        ({"uri": "file://.meltano/state"}, "absolute path"),
        ({"uri": "s3:///state"}, "names no bucket"),
        ({"uri": "s3://b", "s3": {"aws_secret_access_key": "s3cret"}}, "Only one of"),
        ({"uri": "gs://b", "gcs": {"application_credentials_json": "{s3cret"}}, "not valid JSON"),
        ({"uri": "gs://b", "gcs": {"application_credentials_path": "s3cret"}}, "not a file"),
        ({"uri": "azure://c"}, "has no account"),
    ],
)
def test_wrong_settings_are_explained(tmp_path, monkeypatch, libraries, backend, message):
    monkeypatch.setitem(sys.modules, "s3fs", None)
    with pytest.raises(ConfigurationError, match=message) as raised:
        Place(tmp_path, backend=backend).states.ids()
    assert "s3cret" not in str(raised.value)
