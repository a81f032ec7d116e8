"""Showing slow starts, each with the steps that took its time."""

from __future__ import annotations

from typing import Any

from raywei.cli.output import age, say

_MOST_SHOWN = 5
_OUTCOMES = {
    "local_hit": "found it stored",
    "local_production": "produced it, or waited for that,",
    "remote_import": "imported it",
    "canonical_fallback": "gave up on the cache",
    "failed": "got no lease",
}


def print_starts(starts: list[dict[str, Any]]) -> None:
    if not (starts := [start for start in starts if not start.get("is_prewarm")]):
        return
    say()
    say("Slow starts, the latest first", style="bold")
    for start in sorted(starts, key=lambda start: -start["ended"])[:_MOST_SHOWN]:
        what = start["key"][:12] + (f" ({start['name']})" if start["name"] else "")
        who = f"pid {start['pid']} ({start['program']}) on {start['host']}"
        outcome = _OUTCOMES.get(start["outcome"], start["outcome"])
        say(f"{age(start['ended'])} ago, {what}: {who} {outcome} in {start['seconds']:.1f} s")
        for step in start["steps"]:
            say(f"  {step['seconds']:7.1f} s  {step['stage']}: {step['result']}. {_cause(step)}".rstrip())
        if start["carrier_reason"]:
            say(f"{'':13}Its carrier is {start['carrier']}: {start['carrier_reason']}.")
    if len(starts) > _MOST_SHOWN:
        say(f"--json has {len(starts) - _MOST_SHOWN} more.")


def _cause(step: dict[str, Any]) -> str:
    if step["result"] == "hit":
        return "This step includes importing torch, fingerprinting the source, staging in plasma and any checksums."
    return " ".join((step["message"] or "").splitlines())
