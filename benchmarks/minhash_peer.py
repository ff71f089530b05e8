"""Runs datatrove's four MinHash stages, with its defaults and two workers.

Usage: python minhash_peer.py PARQUET_FOLDER OUT
"""

import sys

from datatrove.executor import LocalPipelineExecutor
from datatrove.pipeline.dedup import minhash
from datatrove.pipeline.readers import ParquetReader
from datatrove.pipeline.writers import ParquetWriter


def main(source: str, out: str) -> None:
    reader = ParquetReader(source, read_metadata=False)
    signatures, buckets, ids = (f"{out}/{name}" for name in ("signatures", "buckets", "ids"))
    stages = [
        ([reader, minhash.MinhashDedupSignature(signatures)], 2),
        ([minhash.MinhashDedupBuckets(signatures, buckets)], minhash.MinhashConfig().num_buckets),
        ([minhash.MinhashDedupCluster(buckets, ids)], 1),
        ([reader, minhash.MinhashDedupFilter(ids), ParquetWriter(f"{out}/kept")], 2),
    ]
    for number, (steps, tasks) in enumerate(stages):
        logs = f"{out}/logs/{number}"
        LocalPipelineExecutor(steps, tasks, workers=min(tasks, 2), logging_dir=logs).run()


if __name__ == "__main__":
    main(*sys.argv[1:])
