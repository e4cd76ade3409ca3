"""The questions that a user has in the morning, answered in sentences. The terminal and the page both show these."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from tilewright.database.changes import REGRESSIONS
from tilewright.database.records import Record
from tilewright.ir.units import show_duration, show_seconds

from .bench import name_of_peers
from .gain_curve import GainCurve
from .plan_report import TunedModel
from .sections import Section
from .style import label_of

WORTH_MORE = 0.01
"""If the second half of a campaign gained this much, as long again is likely to gain something too."""
FEW_TRIALS = 8
_SHOWN = 5


@dataclass(frozen=True)
class Answer:
    question: str
    lines: Sequence[str]


def for_section(section: Section, curve: GainCurve | None) -> list[Answer]:
    return [
        Answer("How much time do I save?", list(_savings(section))),
        Answer("Should it have run longer?", [_verdict(section, curve)]),
        Answer("How far is each kernel from its roof?", list(_roofs(section))),
    ]


def for_model(model: TunedModel) -> list[Answer]:
    answers = [Answer("How much time do I save?", list(_model_savings(model)))]
    if model.plans:
        answers.append(Answer("What did the error budget buy?", list(_budget(model))))
    return answers


def for_changes(rows: Sequence[Record], since: str) -> Answer:
    counts = Counter(row["change"] for row in rows)
    summary = ", ".join(f"{count} {change}" for change, count in counts.most_common()) or "there are no winners"
    worst = [row for row in rows if row["change"] in REGRESSIONS]
    best = [row for row in reversed(rows) if row["change"] == "faster"]
    details = [
        f"{label_of(row['workload'], 70)}: {row['speedup']:.2f}x as fast as before"
        for row in (*worst[:_SHOWN], *best[:_SHOWN])
        if row["speedup"]
    ]
    return Answer("What changed since last night?", [f"Since {since}: {summary}.", *details])


def _savings(section: Section) -> Iterator[str]:
    if not section.seconds:
        yield "Nothing here was measured."
        return
    yield f"The counted calls take {_against(section.seconds, section.default_seconds, 'the default schedules')}."
    if raced := [each for each in section.entries if each.over_library]:
        theirs = sum(each.count * each.seconds * (each.over_library or 1) for each in raced)
        served = [each for each in raced if each.is_served]
        saved = sum(each.count * each.seconds * ((each.over_library or 1) - 1) for each in served)
        yield (
            f"The recorded calls take {show_seconds(theirs)} in the program's own library. `tilewright run` serves "
            f"{len(served)} of their {len(raced)} shapes, "
            f"which saves {show_seconds(saved)}, or {saved / theirs:.0%}."
        )
    if timed := [(x.count, x.comparison) for x in section.entries if x.comparison and x.comparison.peers]:
        ours = sum(count * each.seconds for count, each in timed)
        fastest = sum(count * min(each.peers.values()) for count, each in timed)
        scope = "They" if len(timed) == len(section.entries) else f"The {len(timed)} workloads that peers compute"
        yield f"{scope} take {_against(ours, fastest, name_of_peers(section.comparisons) + ' for each')}."
        for name in (name for name in timed[0][1].peers if all(name in each.peers for _, each in timed)):
            theirs = sum(count * each.peers[name] for count, each in timed)
            yield f"With {name} alone they would take {show_seconds(theirs)}: {theirs / ours:.2f}x ours."
    elif section.not_timed:
        yield f"No peer was timed: {section.not_timed}."


def _against(ours: float, theirs: float, rival: str) -> str:
    difference = f"{'saves' if ours <= theirs else 'costs'} {show_seconds(abs(theirs - ours))}"
    return (
        f"{show_seconds(ours)}, against {show_seconds(theirs)} with {rival}: {theirs / ours:.2f}x, which {difference}"
    )


def _verdict(section: Section, curve: GainCurve | None) -> str:
    if curve is None:
        if any(each.workload and each.workload.symbols for each in section.entries):
            return "A range's trials belong to the fixed sizes that stand for it. A report with no sources has those."
        return "This file holds no trials to tell by."
    barely = sum(x.count * x.seconds for x in section.entries if x.winner["trials"] < FEW_TRIALS) / section.seconds
    history = (
        f"{show_duration(curve.seconds[-1])} of tuning gained {curve.gains[-1] - 1:z.1%}, "
        f"and its second half {curve.late_gain:z.1%}"
    )
    if barely > 0.2:
        return f"Yes. Workloads with {barely:.0%} of the time have had fewer than {FEW_TRIALS} trials. {history}."
    return f"{'Probably' if curve.late_gain >= WORTH_MORE else 'No'}. {history}."


def _roofs(section: Section) -> Iterator[str]:
    under = [(each, each.roof) for each in section.entries if each.roof]
    if not under:
        yield f"The roofs were not measured: {section.not_timed or 'no kernel here has a fixed size on a CPU'}."
        return
    total = sum(each.count * each.seconds for each, _ in under)
    at_roofs = sum(each.count * each.seconds * min(roof.share, 1) for each, roof in under)
    yield f"Weighted by time, the kernels reach {at_roofs / total:.0%} of their roofs. These could gain the most:"
    for each, roof in sorted(under, key=lambda x: x[0].count * x[0].seconds * (x[1].share - 1))[:_SHOWN]:
        yield f"{label_of(each.winner['workload'], 70)}: {roof.share:.0%} of the roof of {roof.name}"


def _model_savings(model: TunedModel) -> Iterator[str]:
    result = model.result
    untuned = "the untuned exact model" if result["tolerance"] is not None else "the untuned model"
    yield f"A call takes {_against(result['seconds'], result['default_seconds'], untuned)}."
    if timed := model.comparison:
        for name, seconds in sorted(timed.peers.items(), key=lambda peer: peer[1]):
            distance = f" Its distance is {timed.distances[name]:.3g}." if name in timed.distances else ""
            yield f"Timed now, it takes {_against(timed.seconds, seconds, name)}.{distance}"
    elif ".." in result["shapes"]:
        yield "Peers are compared at one size: run `tilewright bench` on it with that size."
    else:
        yield "No peer was timed. That takes its ONNX file as a source, and no --no-bench."


def _budget(model: TunedModel) -> Iterator[str]:
    distance, tolerance = model.result["distance"], model.result["tolerance"]
    yield f"{model.gain:.2f}x the speed, at a distance of {distance:.3g} where {tolerance:g} is allowed."
    yield "Layers: " + "; ".join(f"{count} {choice}" for choice, count in model.choices.most_common()) + "."
    front = "; ".join(f"{1 / plan['ratio']:.2f}x at {plan['distance']:.3g}" for plan in model.front)
    yield f"The front, before any kernel is tuned: {front}."
