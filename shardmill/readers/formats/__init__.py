"""One reader for each format. Each yields `Rows`; given no options, it yields whole records."""
