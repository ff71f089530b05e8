from shardmill.readers.rows import to_documents as sift  # noqa: F401  # MOVED: shardmill.readers.rows.to_documents
