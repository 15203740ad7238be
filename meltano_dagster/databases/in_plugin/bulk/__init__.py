"""The two ends of a direct copy: the reader beside tap-postgres, and the writers beside a loader.

Rows go from one to the other in files of a few megabytes, so memory and disk stay flat.
"""
