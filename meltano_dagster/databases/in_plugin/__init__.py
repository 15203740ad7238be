"""The processes that run in a plugin's own environment, and ask its database.

server.py is a loader's, and extractors.py an extractor's. That environment has the driver, the
right file format, and the code that turns the plugin's config into a connection. It does not have
this package, and its Python may be as old as 3.9, so these modules import only each other and the
standard library.
"""
