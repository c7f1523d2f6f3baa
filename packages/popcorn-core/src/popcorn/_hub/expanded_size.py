"""A script: reads a JSON list of Parquet files, and prints the bytes that each expands to.

A few kilobytes of Parquet can expand to gigabytes, and the sizes in a file's footer may be false.
So files are first opened here, in a process that on Linux cannot take more memory than its argument allows.
"""

import json
import sys
from pathlib import Path


def _limit_memory(extra_bytes: int) -> None:
    if sys.platform == "linux":
        import resource

        in_use = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
        current, hard = resource.getrlimit(resource.RLIMIT_AS)
        if current == resource.RLIM_INFINITY or current > in_use + extra_bytes:
            resource.setrlimit(resource.RLIMIT_AS, (in_use + extra_bytes, hard))


def main() -> None:
    import pyarrow as pa
    import pyarrow.parquet as pq

    pa.set_memory_pool(pa.system_memory_pool())  # the others reserve address space far ahead
    _limit_memory(int(sys.argv[1]))
    for path in json.load(sys.stdin):
        file = pq.ParquetFile(pa.BufferReader(Path(path).read_bytes()), pre_buffer=False)
        groups = (file.read_row_group(number, use_threads=False) for number in range(file.num_row_groups))
        print(sum(group.nbytes for group in groups), flush=True)


if __name__ == "__main__":
    main()
