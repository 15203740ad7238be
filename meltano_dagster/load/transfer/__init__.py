"""Moving a load's records: sources, stages and sinks."""
