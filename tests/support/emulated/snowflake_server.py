"""fakesnow, with a path `/sql` at which a test runs statements with no connector."""

import importlib

from . import loopback


def main():
    loopback.confine()
    loopback.end_with_the_tests()
    loopback.confine_duckdb()

    import pyarrow
    import uvicorn
    from starlette.responses import JSONResponse

    server = importlib.import_module("fakesnow.server")  # The package has a function of that name.

    def response(content, **options):
        """Older connectors expect a second token from a login."""
        if "token" in (content.get("data") or {}):
            content["data"]["masterToken"] = content["data"]["token"]
        return JSONResponse(content, **options)

    def to_ipc(table, original=server.to_ipc):
        """Older connectors crash on a time with a zone, unless its column gives its size."""
        size = {b"byteLength": "16"}
        fields = [each.with_metadata(each.metadata | size) for each in table.schema]
        return original(table.cast(pyarrow.schema(fields)))

    async def run_sql(request):
        asked = await request.json()
        cursor = server.shared_fs.connect(asked["database"]).cursor()
        return JSONResponse(cursor.execute(asked["query"]).fetchall())

    server.JSONResponse, server.to_ipc = response, to_ipc
    server.app.add_route("/sql", run_sql, methods=["POST"])
    uvicorn.run(server.app, host=loopback.HOST, port=loopback.PORTS[0], log_level="warning")


main()
