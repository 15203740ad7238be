"""The inspector's process, which runs in a loader's own environment and only ever reads.

That environment has the driver, the right file format, and the code that turns the loader's config
into a connection. It does not have this package, and its Python may be as old as 3.9, so these
modules import only each other and the standard library.
"""
