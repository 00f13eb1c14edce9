"""The time and memory of `je.io.load` on CSV files of about 200 MB, beside `pandas.read_csv`.

Run it as `python scripts/benchmarks/reading.py`. Each call has a process of its own, and its memory
is the growth of that process's peak beyond the imports, as Linux reports it.
"""

import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pandas as pd

_MEASURE = """
import re, sys, time, pandas as pd, jaxerm as je
def peak(): return 1024 * int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
def read(path): return {call}
read(sys.argv[1] + ".head")
before, start = peak(), time.perf_counter()
result = read(sys.argv[1])
print(time.perf_counter() - start, (peak() - before) / {size})
"""
_CALLS = {
    "pandas": {"call": "pd.read_csv(path)", "size": "result.memory_usage().sum()"},
    "jaxerm": {"call": "je.io.load(path, missing='drop')", "size": "sum(a.nbytes for a in result)"},
}


def tables() -> Iterator[tuple[str, pd.DataFrame, int]]:
    """Yield a name, some rows, and how often to repeat them."""
    random = np.random.default_rng(0)

    def floats(n: int, d: int) -> pd.DataFrame:
        return pd.DataFrame(random.normal(size=(n, d))).add_prefix("x")

    yield "250,000 × 40 floats", floats(10_000, 40), 25
    yield (
        "the same with 1% of the rows incomplete",
        floats(10_000, 40).mask(random.random((10_000, 40)) < 0.00025),
        25,
    )
    towns = {f"town{k}": random.choice(["Ayr", "Bath", "Cork, IE"], 10_000) for k in range(2)}
    yield (
        "2,200,000 × 10, two of them text",
        pd.DataFrame(towns).join(floats(10_000, 8).round(6)),
        220,
    )
    yield "2,000 × 5,000 floats", floats(200, 5000), 10


def measured(path: Path, side: str) -> np.ndarray:
    command = [sys.executable, "-c", _MEASURE.format(**_CALLS[side]), path]
    runs = [subprocess.check_output(command).split() for _ in range(3)]
    return np.median(np.array(runs, float), 0)


if __name__ == "__main__":
    print("| table | MB | jaxerm | pandas | peak memory over the result |\n|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        for name, rows, repeats in tables():
            path = Path(folder, "table.csv")
            rows[:50].to_csv(f"{path}.head", index=False)
            header, body = rows.to_csv(index=False).split("\n", 1)
            path.write_text(header + "\n" + body * repeats)
            (ours, share), (theirs, _) = measured(path, "jaxerm"), measured(path, "pandas")
            size = path.stat().st_size / 1e6
            print(f"| {name} | {size:.0f} | {ours:.2f} s | {theirs:.2f} s | {share:.1f} |")
