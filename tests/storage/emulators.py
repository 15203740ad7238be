"""S3, Google Cloud Storage and Azure Blob Storage on loopback, with made-up credentials.

Each has `new_backend`, which makes a bucket and returns the `state_backend` settings for it.
"""

import base64
import io
import json
import os
import socket
import subprocess
import threading
from functools import partial
from http import HTTPStatus
from http.server import HTTPServer
from uuid import uuid4

from tests.support.environment import REPOSITORY, free_port, missing, program
from tests.support.project import wait_until

HOST = "127.0.0.1"
S3_SECRET = "s3/s3cret+word"
GOOGLE_TOKEN = "made-up-token"
AZURE_KEY = base64.b64encode(b"a made-up key for the emulator").decode()


class _InThread:
    def __enter__(self):
        self._server = self._make_server()
        self.url = f"http://{HOST}:{self._server.server_port}"
        threading.Thread(target=self._server.serve_forever, daemon=True).start()
        return self

    def __exit__(self, *exception):
        self._server.shutdown()
        self._server.server_close()


class S3(_InThread):
    """moto. Like some services that resemble S3, it can have `conditions` refused or ignored."""

    conditions = "honoured"

    def _make_server(self):
        from moto.server import DomainDispatcherApplication, create_backend_app
        from werkzeug.serving import make_server

        moto = DomainDispatcherApplication(create_backend_app)

        def application(request, start_response):
            if self.conditions == "ignored":
                request.pop("HTTP_IF_NONE_MATCH", None)
            elif self.conditions == "refused" and "HTTP_IF_NONE_MATCH" in request:
                start_response("501 Not Implemented", [("Content-Type", "application/xml")])
                return [b"<Error><Code>NotImplemented</Code><Message>No</Message></Error>"]
            return moto(request, start_response)

        return make_server(HOST, 0, application, threaded=True)

    def new_backend(self):
        import boto3

        settings = {
            "endpoint_url": self.url,
            "aws_access_key_id": "testing",
            "aws_secret_access_key": S3_SECRET,
        }
        name = uuid4().hex
        boto3.client("s3", region_name="us-east-1", **settings).create_bucket(Bucket=name)
        return {"uri": f"s3://{name}/a/b", "s3": settings}


class Google(_InThread):
    """gcp-storage-emulator, with what it lacks: signing in, and `ifGenerationMatch=0`."""

    def _make_server(self):
        from cryptography.hazmat.primitives import serialization as encode
        from cryptography.hazmat.primitives.asymmetric import rsa
        from gcp_storage_emulator import server
        from gcp_storage_emulator.storage import Storage

        self.authorizations = authorizations = set()
        self._storage = storage = Storage(use_memory_fs=True)
        key = rsa.generate_private_key(65537, 2048)
        self._key = key.private_bytes(
            encode.Encoding.PEM, encode.PrivateFormat.PKCS8, encode.NoEncryption()
        ).decode()

        class Handler(server.RequestHandler):
            def do_POST(self):  # noqa: N802 - the name is http.server's
                body = self.rfile.read(int(self.headers["Content-Length"]))
                if self.path == "/token":
                    return self.answer(HTTPStatus.OK, access_token=GOOGLE_TOKEN, expires_in=3600)
                authorizations.add(self.headers["Authorization"])
                if "ifGenerationMatch=0" in self.path:
                    bucket, name = (
                        self.path.split("/")[5],
                        json.loads(body.split(b"\r\n")[3])["name"],
                    )
                    if name in storage.objects.get(bucket, {}):
                        return self.answer(HTTPStatus.PRECONDITION_FAILED)
                self.rfile = io.BytesIO(body)
                return super().do_POST()

            def answer(self, status, **content):
                response = server.Response(self)
                response.status = status
                response.json(content)
                response.close()

        return HTTPServer((HOST, 0), partial(Handler, storage))

    def new_backend(self):
        from gcp_storage_emulator.handlers.buckets import create_bucket

        create_bucket(name := uuid4().hex, self._storage)
        account = {
            "type": "service_account",
            "project_id": "tests",
            "client_email": "tests@example.invalid",
            "private_key": self._key,
            "token_uri": f"{self.url}/token",
        }
        settings = {"application_credentials_json": json.dumps(account)}
        return {"uri": f"gs://{name}/a/b", "gcs": settings}


class Azure:
    """Azurite, with the accounts `state` and `tap`."""

    def __enter__(self):
        script = REPOSITORY / ".peers/azurite/node_modules/.bin/azurite-blob"
        if not script.exists():
            missing("Azurite is absent: run `make peers`")
        self._port = free_port()
        self._process = subprocess.Popen(
            [
                *(program("node"), script, "--blobHost", HOST, "--blobPort", str(self._port)),
                *("--inMemoryPersistence", "--silent", "--skipApiVersionCheck"),
                "--disableTelemetry",
            ],
            env={**os.environ, "AZURITE_ACCOUNTS": f"state:{AZURE_KEY};tap:{AZURE_KEY}"},
            stdout=subprocess.DEVNULL,
        )
        try:
            wait_until(self._is_listening, pause=0.1)
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *exception):
        self._process.kill()
        self._process.wait()

    def _is_listening(self):
        assert self._process.poll() is None, "Azurite ended"
        with socket.socket() as client:
            return client.connect_ex((HOST, self._port)) == 0

    def url_of(self, account):
        return f"http://{HOST}:{self._port}/{account}"

    def connection_string(self, account):
        return (
            f"DefaultEndpointsProtocol=http;AccountName={account};AccountKey={AZURE_KEY};"
            f"BlobEndpoint={self.url_of(account)};"
        )

    def create_container(self, name, account):
        from azure.storage.blob import BlobServiceClient

        with BlobServiceClient.from_connection_string(self.connection_string(account)) as client:
            client.create_container(name)

    def new_backend(self):
        self.create_container(name := uuid4().hex, "state")
        settings = {"connection_string": self.connection_string("state")}
        return {"uri": f"azure://{name}/a/b", "azure": settings}
