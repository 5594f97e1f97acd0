"""`dataflow report`: one self-contained HTML page about the loops of some logs."""

from collections.abc import Iterable, Sequence
from html import escape

from dataflow.termination import reporting
from dataflow.termination.ledger import LoopStatus
from dataflow.views import cells, plots
from dataflow.views.survey import Survey

_STYLE = """
:root { color-scheme: light dark; --line: #8884; --bad: #d0392b; --doubtful: #b97800;
  --live: #1a8fb0; --fine: #3b8a4e; --left: #3273c5; }
body { font: 15px/1.5 system-ui, sans-serif; max-width: 60rem; margin: 2rem auto; padding: 0 1rem;
  overflow-wrap: anywhere; }
h2 { margin-top: 2.2rem; } h3 { margin: 0; } a { color: inherit; }
.scroll, pre { overflow-x: auto; overflow-wrap: normal; }
table { border-collapse: collapse; width: 100%; }
th, td { text-align: left; padding: .25rem .6rem; border-bottom: 1px solid var(--line); }
th:nth-child(3), td:nth-child(3) { text-align: right; font-variant-numeric: tabular-nums; }
.bad { --mood: var(--bad); } .doubtful { --mood: var(--doubtful); }
.live { --mood: var(--live); } .fine { --mood: var(--fine); }
td:nth-child(4), td:last-child, .key { color: var(--mood); } rect { fill: var(--mood); }
section { border-left: 4px solid var(--mood); padding-left: 1rem; margin: 1.8rem 0; }
section p { margin: .3rem 0; } pre { font-size: 13px; background: #8881; padding: .8rem; }
.plots { display: grid; grid-template-columns: repeat(auto-fill, minmax(min(22rem, 100%), 1fr));
  gap: 1rem; }
figure { margin: .5rem 0 0; } figcaption { font: 13px ui-monospace, monospace; }
svg { width: 100%; } .scroll svg { min-width: 44rem; }
text { font-size: 12px; fill: currentColor; opacity: .75; }
polyline { fill: none; stroke-width: 1.5; } .grid { stroke: var(--line); }
.left { stroke: var(--left); } circle { fill: var(--left); }
.right { stroke: gray; stroke-dasharray: 5 4; } .cross { stroke: var(--bad); stroke-width: 1.5; }
"""

_KEY = {"fine": "ended", "live": "running", "doubtful": "suspected or warned of", "bad": "failed"}


def render(survey: Survey, names: Sequence[str]) -> str:
    loops = sorted(survey.loops(), key=lambda loop: (not loop.is_runaway, not loop.is_troubled))
    overview = survey.overview()
    summary = [cells.totals(overview, len(loops)), *overview.findings(), *survey.notes()]
    title = escape(f"Loops in {', '.join(names)}")
    key = " ".join(f'<span class="key {mood}">■</span> {text}' for mood, text in _KEY.items())
    timeline = plots.timeline(loops)
    return f"""<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>{title}</title>
<style>{_STYLE}</style>
<h1>{title}</h1>
{_each("p", summary)}
<div class="scroll"><table>
<tr>{_each("th", cells.HEADINGS)}</tr>
{"".join(_row(number, loop) for number, loop in enumerate(loops))}
</table></div>
{timeline and f'<h2>Timeline</h2><div class="scroll">{timeline}</div>'}
<p>{key}</p>
<h2>Convergence and reports</h2>
<p>Each plot shows one comparison in a loop's condition: its left side solid, its right side dashed.
A cross at the top marks NaN or infinity.</p>
{"".join(_section(number, loop) for number, loop in enumerate(loops))}
</html>
"""


def _each(tag: str, texts: Iterable[str]) -> str:
    return "".join(f"<{tag}>{escape(text)}</{tag}>" for text in texts)


def _row(number: int, loop: LoopStatus) -> str:
    run, name, *rest = cells.cells(loop)
    link = f'<td><a href="#loop-{number}">{escape(name)}</a></td>'
    return f'<tr class="{cells.mood(loop)}">{_each("td", [run])}{link}{_each("td", rest)}</tr>\n'


def _section(number: int, loop: LoopStatus) -> str:
    run, name, iterations, progress, _, forecast, verdict = cells.cells(loop)
    facts = [f"run {run}", f"{iterations} iterations", progress, forecast, verdict]
    figures = "".join(
        f"<figure><figcaption>{escape(test)}</figcaption>{plot}</figure>"
        for test, samples in reporting.history(loop.record).items()
        if (plot := plots.convergence(test, samples))
    )
    patterns = (f"{name}: {found}" for name, found in reporting.patterns(loop.record).items())
    details = _each("pre", [str(loop.report)]) if loop.report else _each("p", ["; ".join(patterns)])
    return (
        f'<section id="loop-{number}" class="{cells.mood(loop)}">{_each("h3", [name])}'
        f'{_each("p", [" · ".join(filter(None, facts))])}<div class="plots">{figures}</div>'
        f"{details}</section>\n"
    )
