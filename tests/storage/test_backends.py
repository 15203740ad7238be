"""Folders and buckets as state backends."""

import json
import sys
import time
import traceback
from dataclasses import replace

import pytest

from meltano_dagster.errors import ConfigurationError, StorageError
from meltano_dagster.storage.buckets import SCHEMES, BucketFiles
from tests.storage import emulators
from tests.storage.places import ID, Place, marks

pytestmark = pytest.mark.usefixtures("loopback_only")


def write(place, name, content):
    path = place.root / "state" / ID / name
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content)
    return path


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


def files_of(place):
    return BucketFiles(place.backend["uri"], place.backend)


def test_a_lock_in_a_bucket_is_waited_for_and_none_is_left(bucket):
    bucket.backend.update(lock_timeout_seconds=1, lock_retry_seconds=0.2)
    taken_at = time.time()
    files_of(bucket).replace(f"{ID}/lock", str(taken_at).encode())
    bucket.seed(users=1)
    assert bucket.states.history(ID)[0].time.timestamp() > taken_at + 1
    assert files_of(bucket).names() == [f"{ID}/state.json"]


def test_of_two_that_find_the_lock_free_only_one_takes_it(bucket):
    scheme, _, name, *_ = bucket.backend["uri"].replace(":", "").split("/")
    service = SCHEMES[scheme]
    client = service(name, bucket.backend[service.SETTINGS])
    assert [client.put_if_absent("lock", text) for text in (b"first", b"second")] == [True, False]
    assert client.get("lock") == b"first"


def test_a_prefix_does_not_take_in_its_neighbours(bucket):
    bucket.seed(users=1)
    neighbour = replace(bucket, backend={**bucket.backend, "uri": f"{bucket.backend['uri']}c/"})
    neighbour.run(marks(users=2), "other")
    assert (bucket.states.ids(), neighbour.states.ids()) == ([ID], ["other"])


def test_a_missing_bucket_is_not_taken_for_missing_state(bucket):
    uri = bucket.backend["uri"].partition("://")[0] + "://absent/state"
    place = replace(bucket, backend={**bucket.backend, "uri": uri})
    for use in (place.stored, place.states.ids, lambda: place.run({}, save=False)):
        with pytest.raises(StorageError, match=rf"{uri} .* does not exist"):
            use()


@pytest.mark.slow
def test_s3_takes_credentials_from_the_uri_and_never_shows_them(tmp_path, s3):
    backend = s3.new_backend()
    backend["uri"] = backend["uri"].replace("://", f"://testing:{emulators.S3_SECRET}@")
    backend["s3"] = {"endpoint_url": s3.url}
    Place(tmp_path, backend=backend).seed(users=1)
    assert Place(tmp_path, backend=backend).stored() == marks(users=1)
    backend["uri"] = f"s3://testing:{emulators.S3_SECRET}@absent"
    with pytest.raises(StorageError, match="s3://absent cannot") as raised:
        Place(tmp_path, backend=backend).stored()
    assert "s3cret" not in "".join(traceback.format_exception(raised.value))


@pytest.mark.slow
@pytest.mark.parametrize("conditions", ["refused", "ignored"])
def test_a_service_like_s3_without_conditional_writes_works(tmp_path, s3, monkeypatch, conditions):
    monkeypatch.setattr(s3, "conditions", conditions)
    place = Place(tmp_path, backend=s3.new_backend())
    place.run(marks(users=1))
    assert place.stored() == marks(users=1)
    files = files_of(place)
    assert [files.create("lock", text) for text in (b"first", b"second")] == [True, False]
    assert files.read("lock") == b"first"


@pytest.mark.slow
@pytest.mark.parametrize("name", ["application_credentials_path", "application_credentials"])
def test_a_key_file_signs_in_to_google(tmp_path, gcs, name):
    backend = gcs.new_backend()
    path = tmp_path / "key.json"
    path.write_text(backend["gcs"]["application_credentials_json"])
    gcs.authorizations.clear()
    Place(tmp_path, backend={**backend, "gcs": {name: str(path)}}).seed(users=1)
    assert gcs.authorizations == {f"Bearer {emulators.GOOGLE_TOKEN}"}


@pytest.mark.slow
def test_a_taps_azure_variables_do_not_move_the_state(tmp_path, azure, monkeypatch):
    from azure.core.credentials import AzureNamedKeyCredential

    ours, taps = azure.new_backend(), azure.connection_string("tap")
    container = ours["uri"].split("/")[2]
    azure.create_container(container, "tap")
    monkeypatch.setenv("AZURE_STORAGE_CONNECTION_STRING", taps)
    monkeypatch.setenv("AZURE_STORAGE_SAS_TOKEN", "sig=of-the-tap")
    # The host's own identity would be asked of Azure.
    identity = AzureNamedKeyCredential("state", emulators.AZURE_KEY)
    monkeypatch.setattr("azure.identity.DefaultAzureCredential", lambda: identity)
    by_url = {**ours, "azure": {"storage_account_url": azure.url_of("state")}}
    Place(tmp_path, backend=by_url).seed(users=1)
    assert Place(tmp_path, backend=ours).stored() == marks(users=1)
    assert Place(tmp_path, backend={**ours, "azure": {"connection_string": taps}}).stored() is None


@pytest.mark.slow
def test_a_wrong_azure_key_is_an_error_that_does_not_show_it(tmp_path, azure):
    backend, wrong = azure.new_backend(), "czNjcmV0LWFuZC13cm9uZw=="
    settings = backend["azure"]
    settings["connection_string"] = settings["connection_string"].replace(
        emulators.AZURE_KEY, wrong
    )
    with pytest.raises(StorageError, match="authenticate") as raised:
        Place(tmp_path, backend=backend).stored()
    assert wrong not in "".join(traceback.format_exception(raised.value))


@pytest.mark.parametrize(
    ("backend", "module", "package"),
    [
        ({"uri": "s3://bucket"}, "botocore.session", "botocore"),
        ({"uri": "gs://bucket"}, "google.cloud.storage", "google-cloud-storage"),
        (
            {"uri": "azure://container", "azure": {"connection_string": "any"}},
            "azure.storage.blob",
            "azure-identity azure-storage-blob",
        ),
    ],
)
def test_a_missing_extra_gives_its_install_command(tmp_path, monkeypatch, backend, module, package):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(ConfigurationError, match=f"pip install {package}$"):
        Place(tmp_path, backend=backend).states.ids()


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
def test_wrong_settings_are_explained(tmp_path, backend, message):
    with pytest.raises(ConfigurationError, match=message) as raised:
        Place(tmp_path, backend=backend).states.ids()
    assert "s3cret" not in str(raised.value)
