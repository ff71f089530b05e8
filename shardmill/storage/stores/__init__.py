"""The places where files lie, each behind the `Store` interface of base.py.

    disk.py           local paths
    s3.py             s3://, which builds on object_store.py
    object_store.py   any other URL that fsspec has a driver for, such as gs://
    http.py           http:// and https://, through http_client.py
    hub.py            hf://datasets/, which builds on http.py and shares links through hub_links.py

A remote store only makes single attempts. `RemoteStore` repeats them by the policy in retries.py.
"""
