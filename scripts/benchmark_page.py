"""Write the tables of docs/benchmarks.md and the README from docs/benchmark.json.

To publish another run, copy its benchmark.json there first.
"""

import json
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

ROOT = Path(__file__).parents[1]
RUN = ROOT / "docs" / "benchmark.json"
PAGES = ROOT / "README.md", ROOT / "docs" / "benchmarks.md"
HEADLINES = {
    "W1": "A logistic path of 256 penalties",
    "W4": "2,000 small logistic problems",
    "W4 ball": "The same in a ball",
    "W5": "2,000 small support vector machines",
    "W10": "A softmax path, 500 features",
    "W11": "Cross-validated ridge for 1,000 targets",
    "W12": "400 Poisson elastic nets",
    "W6": "Rademacher complexities, 4,096 draws, under jit",
    "W6 eager": "The same outside jit",
    "W14": "A logistic path on sparse text",
    "W13 square": "A lasso path, 300 × 10,000",
    "W9": "A lasso path, 10,000 × 100",
    "W14 hinge 0.0001": "One support vector machine on sparse text",
    "F2": "One logistic fit, 500 × 30",
}
_OTHER_PEER = re.compile(r" (adelie|celer|skglm|Moreau|threads)$")
_OTHER_WAY = re.compile(r" (vmap|optax|jaxopt)$")
_LIBRARY = re.compile(
    r"liblinear|scikit-learn|cvxpy|NumPy|adelie|celer|glum|skglm|himalaya|Moreau|ReHLine|HiGHS"
)
_TIE = 1.4
"""Runs on the same machine differ by up to this factor."""


def ratio(value: float | None) -> str:
    """Round to what the noise supports: a tie, or one digit, but two where 15 would become 20."""
    if value is None:
        return ""
    digits = 2 if f"{value:e}".startswith("1") else 1
    return "tie" if 1 / _TIE <= value <= _TIE else f"{float(f'{value:.{digits}g}'):g}×"


def duration(seconds: float | None) -> str:
    if seconds is None:
        return ""
    rounded = float(f"{seconds:.2g}")
    return f"{1000 * rounded:g} ms" if rounded < 1 else f"{rounded:g} s"


def table(heading: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [heading, ["---"] * len(heading), *rows]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def contests(rows: list[dict]) -> dict[str, dict]:
    """Keep the fastest peer of each workload, and add the ratio for a script that runs it once."""
    imports = {row["name"].removeprefix("import "): row["seconds"] for row in rows}
    best: dict[str, dict] = {}
    for row in rows:
        if not (row["peer_seconds"] and row["first_call"]) or _OTHER_WAY.search(row["name"]):
            continue
        first = best.setdefault(name := _OTHER_PEER.sub("", row["name"]), dict(row))
        if row["peer_seconds"] < first["peer_seconds"]:
            first |= {key: row[key] for key in ("peer", "peer_seconds", "ratio")}
        library = _LIBRARY.search(first["peer"])
        best[name]["library"] = library[0] if library else first["peer"]
        theirs = library and imports[library[0]] + first["peer_seconds"]
        best[name]["script"] = theirs and theirs / (imports["jaxerm"] + first["first_call"])
    return best


def tables(run: dict) -> dict[str, str]:
    rows, versions = run["results"]["rows"], run["versions"]
    best = contests(rows)
    firsts = [row for row in rows if re.match(r"F\d", row["name"])]
    scripts = {
        r["name"]: {"library": "scikit-learn", "ratio": None, "script": r["ratio"]} for r in firsts
    }
    best["W1"]["script"] = scripts["F3"]["script"]  # Timed whole, and not added up.
    headlines = [(job, (scripts | best)[name]) for name, job in HEADLINES.items()]

    def notes(row: dict) -> str:
        numbers = {k: v for k, v in row["notes"].items() if isinstance(v, float)}
        return ", ".join(f"{name} {float(f'{value:.2g}'):g}" for name, value in numbers.items())

    return {
        "headlines": table(
            ["job", "fastest peer", "repeated call", "whole script"],
            [(job, r["library"], ratio(r["ratio"]), ratio(r["script"])) for job, r in headlines],
        ),
        "versions": f"The run had Python {versions['python']}, JAX {versions['jax']} and NumPy "
        f"{versions['numpy']}, on the platform `{run['device']['platform']}`.",
        "first": table(
            ["", "job", "time", "scikit-learn"],
            [
                (r["name"].split()[0], _job(r), duration(r["seconds"]), duration(r["peer_seconds"]))
                for r in firsts
            ],
        ),
        "compiled": table(
            [
                "",
                "workload",
                "jaxerm",
                "first call",
                "fastest peer",
                "its time",
                "repeated",
                "script",
            ],
            [
                (
                    *(name, r["workload"], duration(r["seconds"]), duration(r["first_call"])),
                    *(
                        r["library"],
                        duration(r["peer_seconds"]),
                        ratio(r["ratio"]),
                        ratio(r["script"]),
                    ),
                )
                for name, r in best.items()
            ],
        ),
        "peak": table(
            ["", "notes"], [(r["name"], notes(r)) for r in rows if r["name"] in ("W1", "W4")]
        ),
        "ways": table(
            ["", "time"],
            [
                (r["name"], duration(r["seconds" if "vmap" in r["name"] else "peer_seconds"]))
                for r in rows
                if _OTHER_WAY.search(r["name"]) and r["peer_seconds"]
            ],
        ),
        "larger": table(
            ["", "time", "notes"],
            [
                (r["name"], duration(r["seconds"]), notes(r))
                for r in rows
                if "×" in r["name"] or r["name"] == "million"
            ],
        ),
    }


def _job(row: dict) -> str:
    return re.sub(r"first \w+\(.*\)\S* on", row["name"][3:] + ",", row["workload"])


def render(text: str) -> str:
    """Replace what stands between each `<!-- NAME -->` and the next `<!-- end -->`."""
    found = tables(json.loads(RUN.read_text(encoding="utf-8")))
    marked = r"(?s)(<!-- (\w+) -->).*?(<!-- end -->)"
    return re.sub(marked, lambda m: f"{m[1]}\n\n{found[m[2]]}\n\n{m[3]}", text)


if __name__ == "__main__":
    for page in PAGES:
        page.write_text(render(page.read_text(encoding="utf-8")), encoding="utf-8")
