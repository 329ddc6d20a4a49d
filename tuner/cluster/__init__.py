"""One search on many cards, through Dask."""
