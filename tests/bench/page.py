"""Writes the results into docs/performance.md and its chart."""

import re
import sys
from collections.abc import Callable
from pathlib import Path

from figures import Results, ratio, targets

NAMES = {
    "bridge": "bridge plugin",
    "kuryr": "Kuryr",
    "kuryr-refilling": "Kuryr, refilling",
    "kuryr-ovs": "Kuryr, ML2/OVS",
    "kuryr-ovs-refilling": "Kuryr, ML2/OVS, refilling",
    "noop": "Kuryr, no pools",
    "python-pools": "Python Kuryr, pools",
    "python": "Python Kuryr, no pools",
}


def table(head: list[str], rows: list[list[str]]) -> str:
    lines = [f"| {' | '.join(row)} |" for row in (head, *rows)]
    return "\n".join([lines[0], "|---" * len(head) + "|", *lines[1:]])


def cell(value: float | None, form: str) -> str:
    return "" if value is None else form.format(value)


def comparison(results: Results) -> str:
    def memory(key: str) -> Callable[[str], float | None]:
        return lambda name: ratio(results.median(name, "memory", key), 1024)

    rows: list[tuple[str, Callable[[str], float | None], str]] = [
        ("Pods, one at a time", lambda name: len(results.starts(name)) or None, "{}"),
        ("Pod start, median", results.start_median, "{:.3f} s"),
        ("Pod start, 99th percentile", results.start_p99, "{:.3f} s"),
        ("Pod start, slowest", lambda name: max(results.starts(name), default=None), "{:.3f} s"),
        ("Mean CNI ADD", results.cni_add, "{:.3f} s"),
        ("First connections that failed", results.failed, "{:.0f}"),
        ("50 pods at once, any pools filled", results.burst, "{:.1f} s"),
        ("50 pods at once, default pools", lambda name: results.burst(name, "cold-burst"), "{:.1f} s"),
        ("Idle memory (PSS), controller", memory("controller_kib"), "{:.0f} MiB"),
        ("Idle memory (PSS), daemon", memory("daemon_kib"), "{:.0f} MiB"),
    ]
    return table(
        ["", *NAMES.values()], [[title, *(cell(figure(name), form) for name in NAMES)] for title, figure, form in rows]
    )


def chart(results: Results) -> str:
    medians = {name: median for name in NAMES if (median := results.start_median(name))}
    width, left, longest, top, step = 740, 220, 430, 56, 34
    height = top + step * len(medians) + 12
    lines = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" viewBox="0 0 {width} {height}"'
        ' role="img" font-family="sans-serif" font-size="15" fill="#1f2328">',
        "<title>Median time from creating a pod to its first TCP connection</title>",
        # An image cannot see the page's colours, so it brings its own background.
        f'<rect x="0.5" y="0.5" width="{width - 1}" height="{height - 1}" rx="8" fill="#fff" stroke="#d0d7de"/>',
        '<text x="20" y="32" font-weight="bold">Pod created to first TCP connection, median (shorter is better)</text>',
    ]
    for row, (name, median) in enumerate(medians.items()):
        y, length = top + step * row, longest * median / max(medians.values())
        colour = "#0969da" if NAMES[name].startswith("Kuryr") else "#8c959f"
        lines += [
            f'<text x="{left - 12}" y="{y + 16}" text-anchor="end">{NAMES[name]}</text>',
            f'<rect x="{left}" y="{y}" width="{length:.1f}" height="22" fill="{colour}"/>',
            f'<text x="{left + length + 8:.1f}" y="{y + 16}">{median:.2f} s</text>',
        ]
    return "\n".join([*lines, "</svg>\n"])


def block(results: Results) -> str:
    document = results.document
    paragraphs = [
        "![Median pod start of each contestant, as in the table below](performance.svg)",
        comparison(results),
        f"Neutron alone needs {cell(results.bulk(), '{:.1f} s')} to create and activate 50 ports in bulk.",
        table(
            ["Target, under OVN", "Bound", "Measured", ""],
            [[target.what, target.bound, target.shown, target.verdict] for target in targets(results)],
        ),
        f"Measured by `sudo make bench` on {document['date']}, in {document['minutes']} minutes, with"
        f" {document['rounds']} rounds of {document['pods']} pods, by the\n[method](#method) below."
        f" The whole lab shared one host: {document['hardware']}.\n"
        "Every sample is in [performance.json](performance.json).",
    ]
    if disturbed := results.disturbed():
        paragraphs.append(f"The host was not quiet when these began: {', '.join(disturbed)}.")
    return "\n\n".join(paragraphs)


def render(results: Results, docs: Path) -> None:
    page = docs / "performance.md"
    text, found = re.subn(
        r"(?s)<!-- bench -->.*?<!-- /bench -->",
        lambda _: f"<!-- bench -->\n{block(results)}\n<!-- /bench -->",
        page.read_text(),
    )
    if found != 1:
        sys.exit(f"bench: {page} must have one block from <!-- bench --> to <!-- /bench -->: restore it, then --render")
    page.write_text(text)
    (docs / "performance.svg").write_text(chart(results))
