"""Workers on the machines of a Dask cluster. The search and the store stay with the caller."""
