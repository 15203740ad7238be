import socket

import pytest

from tests.storage import emulators
from tests.storage.places import Place
from tests.support.environment import free_port
from tests.support.marks import further

POSTGRES = pytest.param("postgres", marks=pytest.mark.slow)
S3, GCS, AZURE = (pytest.param(name, marks=pytest.mark.slow) for name in ("s3", "gcs", "azure"))


@pytest.fixture
def loopback_only(monkeypatch):
    """Keeps the clients from every cloud and metadata address, here and in Meltano's process."""
    look_up, refused = socket.getaddrinfo, []

    def guarded(host, *arguments, **options):
        if host not in ("127.0.0.1", "localhost"):
            refused.append(host)
            raise OSError(f"{host} is not on this machine")
        return look_up(host, *arguments, **options)

    monkeypatch.setattr(socket, "getaddrinfo", guarded)
    closed = f"http://127.0.0.1:{free_port()}"
    for name, value in {
        **dict.fromkeys(("http_proxy", "https_proxy", "HTTP_PROXY", "HTTPS_PROXY"), closed),
        **dict.fromkeys(("no_proxy", "NO_PROXY"), "127.0.0.1"),
        "STORAGE_EMULATOR_HOST": closed,
        "NO_GCE_CHECK": "true",
        "AZURE_TOKEN_CREDENTIALS": "EnvironmentCredential",
        "AWS_EC2_METADATA_DISABLED": "true",
    }.items():
        monkeypatch.setenv(name, value)
    yield
    assert refused == []


@pytest.fixture(scope="session")
def s3_server():
    with emulators.S3() as server:
        yield server


@pytest.fixture(scope="session")
def gcs_server():
    with emulators.Google() as server:
        yield server


@pytest.fixture(scope="session")
def azure_server():
    with emulators.Azure() as server:
        yield server


@pytest.fixture
def s3(loopback_only, s3_server):
    return s3_server


@pytest.fixture
def gcs(loopback_only, gcs_server, monkeypatch):
    monkeypatch.setenv("STORAGE_EMULATOR_HOST", gcs_server.url)
    return gcs_server


@pytest.fixture
def azure(loopback_only, azure_server):
    return azure_server


def _place(request, root):
    if request.param == "sqlite":
        return Place(root)
    if request.param == "file":
        return Place(root, backend={"uri": f"file://{root}/state"})
    server = request.getfixturevalue(request.param)
    if request.param == "postgres":
        return Place(root, postgres=server)
    return Place(root, backend=server.new_backend())


@pytest.fixture(params=["sqlite", POSTGRES, "file", S3, further("gcs"), further("azure")])
def anywhere(request, tmp_path):
    """Each state backend."""
    return _place(request, tmp_path)


@pytest.fixture(params=[S3, GCS, AZURE])
def bucket(request, tmp_path):
    return _place(request, tmp_path)


@pytest.fixture(params=["sqlite", POSTGRES])
def database(request, tmp_path):
    """Each system database, which is also the state backend."""
    return _place(request, tmp_path)


@pytest.fixture(params=["sqlite"])
def sqlite(request, tmp_path):
    return _place(request, tmp_path)


@pytest.fixture(params=["file"])
def folder(request, tmp_path):
    return _place(request, tmp_path)
