"""The Singer protocol: catalogs, state and messages. Nothing here touches a file or process."""
