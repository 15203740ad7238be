"""Looking into the databases at a load's two ends, through the plugins' own environments."""
