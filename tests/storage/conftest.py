from uuid import uuid4

import pytest

from tests.storage.places import Place

POSTGRES = pytest.param("postgres", marks=pytest.mark.slow)
S3 = pytest.param("s3", marks=pytest.mark.slow)


@pytest.fixture(scope="session")
def s3_settings():
    from moto.server import ThreadedMotoServer

    server = ThreadedMotoServer("127.0.0.1", port=0, verbose=False)
    server.start()
    yield {
        "endpoint_url": f"http://127.0.0.1:{server.get_host_and_port()[1]}",
        "aws_access_key_id": "testing",
        "aws_secret_access_key": "s3/s3cret+word",
    }
    server.stop()


@pytest.fixture
def bucket(s3_settings):
    import boto3

    client = boto3.client("s3", region_name="us-east-1", **s3_settings)
    client.create_bucket(Bucket=(name := uuid4().hex))
    return name


def _place(request, root):
    get = request.getfixturevalue
    if request.param == "postgres":
        return Place(root, postgres=get("postgres"))
    if request.param == "file":
        return Place(root, backend={"uri": f"file://{root}/state"})
    if request.param == "s3":
        return Place(root, backend={"uri": f"s3://{get('bucket')}/a/b", "s3": get("s3_settings")})
    return Place(root)


@pytest.fixture(params=["sqlite", POSTGRES, "file", S3])
def anywhere(request, tmp_path):
    """Each state backend that can run here."""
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
