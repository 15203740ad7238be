"""Points Google's clients for BigQuery at bqemulator, with anonymous credentials.

It also plays what bqemulator does not have, when a variable asks for it:

- `EMULATOR_LOSES`: rows with this text are passed over without an error.
- `EMULATOR_BILLS`: each query that reads a column would bill this many bytes.
- `EMULATOR_BUFFERS`: all rows are still in a streaming buffer, and so not in the table's metadata.
- `EMULATOR_FAILS_MERGE`: the loader confirms each state at once, as it does after five minutes,
  and its `MERGE` is then refused.
"""

import os
import queue
import re
import time

import google.auth
import grpc
from google.api_core.exceptions import BadRequest
from google.auth.credentials import AnonymousCredentials
from google.cloud.bigquery import Client
from google.cloud.bigquery_storage_v1.services.big_query_write import transports
from google.cloud.bigquery_storage_v1.writer import AppendRowsStream

from .loopback import HOST, PORTS, note

_REST_PORT, _GRPC_PORT = PORTS
_call_api, _send, _sleep = Client._call_api, AppendRowsStream.send, time.sleep


def call_api(self, *arguments, **request):
    if query := (request.get("data") or {}).get("configuration", {}).get("query"):
        note("statement", query["query"])
        _refuse_as_asked(query)
        # All that bqemulator lacks of the loader's MERGE is a table's name before `SET`'s columns.
        query["query"] = re.sub(r"(SET|,) target\.", r"\1 ", query["query"])
    answer = _call_api(self, *arguments, **request)
    if "EMULATOR_BUFFERS" in os.environ and "/tables/" in request.get("path", ""):
        buffer = {"estimatedRows": answer["numRows"], "estimatedBytes": "0", "oldestEntryTime": "0"}
        return {**answer, "numRows": "0", "streamingBuffer": buffer}
    return answer


def _refuse_as_asked(query):
    is_free = query["query"].startswith("SELECT count(*)")
    billed = 0 if is_free else int(os.environ.get("EMULATOR_BILLS", "0"))
    if billed > int(query.get("maximumBytesBilled", billed)):
        raise BadRequest("Over the limit.", errors=[{"reason": "bytesBilledLimitExceeded"}])
    if "EMULATOR_FAILS_MERGE" in os.environ and "MERGE" in query["query"]:
        raise BadRequest("The merge is refused.", errors=[{"reason": "invalidQuery"}])


def send(self, request):
    rows = request.proto_rows.rows.serialized_rows
    if lost := os.environ.get("EMULATOR_LOSES"):
        rows[:] = [row for row in rows if lost.encode() not in row]
    return _send(self, request)


def local_channel(*_, **__):
    """gRPC connects where no audit hook sees it, so each of its channels is made here."""
    return grpc.insecure_channel(f"{HOST}:{_GRPC_PORT}", [("grpc.enable_http_proxy", 0)])


os.environ["BIGQUERY_EMULATOR_HOST"] = f"http://{HOST}:{_REST_PORT}"
google.auth.default = lambda *_, **__: (AnonymousCredentials(), None)
grpc.secure_channel = transports.BigQueryWriteGrpcTransport.create_channel = local_channel
Client._call_api, AppendRowsStream.send = call_api, send
# The loader waits some seconds for each new table to be seen.
time.sleep = lambda seconds: _sleep(min(seconds, 0.05))
if "EMULATOR_FAILS_MERGE" in os.environ:
    from target_bigquery.target import TargetBigQuery

    TargetBigQuery._MAX_RECORD_AGE_IN_MINUTES = 0
    # Before it confirms a state, it waits for its workers to give up waiting for rows.
    _get = queue.Queue.get
    queue.Queue.get = lambda self, block=True, timeout=None: _get(self, block, timeout and 0.3)
