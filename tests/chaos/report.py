"""The counts of a campaign, as docs/testing.md gives them."""

import collections
import math

from tests.chaos import checks
from tests.chaos.causes import Causes


def summary(history):
    causes, dealt = Causes(history), collections.Counter(history.dealt)
    done = [job for job in history.jobs if job.result]
    least, most = min(dealt.values(), default=0), max(dealt.values(), default=0)
    each = f"{least}" if least == most else f"{least} to {most}"
    longest = max((job.seconds for job in done if job.kind not in ("start", "prewarm")), default=0)
    lines = [
        f"Seed {history.seed}: {dealt.total()} faults in {history.seconds:.0f} s, {each} each of {len(dealt)} kinds.",
        "",
        *_table(done, causes),
        "",
        _counted("Leases compared", (_comparison(job.result) for job in done if job.result.lease)),
        _counted("Failures", (job.result.failure.code for job in done if job.result.failure)),
        _counted("Productions", _productions(history, causes)),
        f"Failures explained only by a lack of CPU: {sum(_was_starved(job, causes) for job in done)}.",
        f"The longest wait, but for a prewarm's: {longest:.1f} s.",
    ]
    return "\n".join(lines)


def timeline(history):
    """Everything in the order in which it happened, in seconds from the first job."""
    lines = []
    for job in history.jobs:
        result = job.result and " ".join(map(str, filter(None, vars(job.result).values())))
        lines += [(job.began, f"begin {job}, {job.validation}"), (job.ended, f"end {job}: {result}")]
    for fault in history.faults:
        lines += [(fault.began, f"FAULT {fault}, job {fault.job}"), (fault.ended, f"over: {fault}")]
    for one in history.productions:
        what = f"{history.jobs[one.job]} for {one.wanted[:12]}"
        lines += [(one.began, f"producer of {what}"), (one.ended, f"produced: {what}, published: {one.published}")]
    for copy in history.copies:
        what = f"{copy.key[:12]} on {copy.site}"
        lines += [
            (copy.began, f"placed {what}"),
            (copy.ended, f"{'evicted' if copy.evicted else 'quarantined'} {what}"),
        ]
    lines.sort()
    return "".join(f"{at - lines[0][0]:8.2f} {text}\n" for at, text in lines if at < math.inf)


def _table(jobs, causes):
    rows = collections.defaultdict(collections.Counter)
    for job in jobs:
        if job.kind not in ("start", "release"):
            ending = "Killed" if job.result.outcome == "killed" else "Failed" if job.result.failure else "Succeeded"
            rows[checks.kind_of(job)].update([ending, *["Free of faults"] * (not causes.overlapping(job))])
    columns = ["Succeeded", "Failed", "Killed", "Free of faults"]
    table = [["Work", *columns], ["---"] * 5, *([kind, *(rows[kind][c] for c in columns)] for kind in sorted(rows))]
    return [f"| {' | '.join(map(str, row))} |" for row in table]


def _comparison(result):
    return "with a flipped bit" if result.wrong else "exact"


def _productions(history, causes):
    extra = [reason for _, reason in causes.of_extra_productions()]
    yield from ["first"] * (len(history.productions) - len(extra))
    for reason in extra:
        if reason in (None, "eviction"):
            yield "after an eviction" if reason else "unexplained"
        else:
            yield "after a lack of CPU" if reason.action == "starve" else "after a fault"


def _was_starved(job, causes):
    return bool(job.result.failure) and {fault.action for fault in causes.of_failure(job)} == {"starve"}


def _counted(title, names):
    counts = collections.Counter(names)
    return f"{title}: {counts.total()} ({', '.join(f'{count} {name}' for name, count in counts.most_common())})."
