"""Checks ranges of numbers against a sieve, in parallel."""

import os
import sys
from multiprocessing import Pool

sys.path.append("/app")
from primes import is_prime

LIMIT, SHARDS = 40_000, 8
composites = {0, 1}.union(*(range(n * n, LIMIT, n) for n in range(2, 200)))


def mistakes(shard):
    return [n for n in range(shard, LIMIT, SHARDS) if is_prime(n) == (n in composites)]


if __name__ == "__main__":
    with Pool(int(os.environ.get("TANGRAM_CPUS", 2))) as pool:
        wrong = [number for found in pool.map(mistakes, range(SHARDS)) for number in found]
    print("wrong:", wrong[:10]) if wrong else print("all passed")
