"""The Grafana dashboard. It has the data source and the variables of Ray's own, so it works wherever those do."""

from __future__ import annotations

from typing import Any, NamedTuple

FILE_NAME = "raywei_grafana_dashboard.json"

_SCOPE = 'SessionName=~"$SessionName",instance=~"$Instance",ray_io_cluster=~"$Cluster"'
_DATA_SOURCE = "${datasource}"
_COLUMNS, _HEIGHT = 24, 8


def _series(name: str, *matchers: str) -> str:
    return f"ray_raywei_{name}{{{','.join([*matchers, _SCOPE])}}}"


def _added(name: str, *matchers: str, over: str = "$__interval") -> str:
    """What a counter gained. `increase` would miss a series' first sample, and most processes load only once."""
    series = _series(name, *matchers)
    now = f"max_over_time({series}[{over}])"
    return f"({now} - (last_over_time({series}[10m] offset {over}) or {now} * 0))"


def _sum(by: str, name: str, *matchers: str) -> str:
    return f"sum by ({by}) {_added(name, *matchers)}"


def _total(name: str, *matchers: str) -> str:
    return f"sum{_added(name, *matchers, over='$__range')}"


def _held(name: str, *matchers: str) -> str:
    """A gauge by node. For a moment, a new coordinator's series overlaps the last one's."""
    return f"sum by (instance) (max by (instance, domain) ({_series(name, *matchers)}))"


def _quantile(share: float) -> str:
    return f"histogram_quantile({share}, {_sum('le, outcome', 'resolution_seconds_bucket', _LOADS)})"


def _version(extreme: str) -> str:
    return f"{extreme} by (model) (last_over_time({_series('loaded_version')}[$__interval]))"


class Panel(NamedTuple):
    title: str
    description: str
    unit: str
    style: str  # stat, bars, points or line
    queries: dict[str, str]  # by legend


_LOADS, _HITS = 'by="load"', 'outcome="local_hit"'
_UNCACHED = 'outcome=~"canonical_fallback|failed"'

_ALL_LOADS = _total("resolutions_total", _LOADS)
_TRANSFERRED = _sum("direction, channel", "transferred_bytes_total")

# Each list is one line of panels.
PANELS = [
    [
        Panel(
            "Loads",
            "Artifacts asked for, one for each rank. Prewarms and compile caches do not count.",
            "short",
            "stat",
            {"loads": _ALL_LOADS},
        ),
        Panel(
            "Hit rate",
            "The share of loads that found their artifact on their own node.",
            "percentunit",
            "stat",
            {"hits": f"({_total('resolutions_total', _LOADS, _HITS)} or vector(0)) / {_ALL_LOADS}"},
        ),
        Panel(
            "Loads without the cache",
            "They fell back to the ordinary load, or failed. `raywei status` says why.",
            "short",
            "stat",
            {"loads": f"{_total('resolutions_total', _LOADS, _UNCACHED)} or vector(0)"},
        ),
    ],
    [
        Panel(
            "Hits and misses",
            "Only local_hit is a hit. An import came from a peer or the remote store.",
            "short",
            "bars",
            {
                "{{outcome}}": _sum("outcome", "resolutions_total", _LOADS),
                "prewarms": _sum("by", "resolutions_total", 'by="prewarm"'),
            },
        ),
        Panel(
            "Time to ready",
            "From asking for an artifact to having its tensors.",
            "s",
            "points",
            {"{{outcome}}, median": _quantile(0.5), "{{outcome}}, 95th percentile": _quantile(0.95)},
        ),
    ],
    [
        Panel(
            "Bytes by origin",
            "What loads and prewarms got: stored already, produced, or from a peer or the remote store.",
            "bytes",
            "bars",
            {"{{origin}}": _sum("origin", "leased_bytes_total", 'by!="version"')},
        ),
        Panel(
            "Transfer rates",
            "Between stores, and with the remote store. Each point is the mean over its interval.",
            "binBps",
            "line",  # stacked bars would count each byte as sent and again as received
            {"{{direction}}, {{channel}}": f"{_TRANSFERRED} * 1000 / $__interval_ms"},
        ),
    ],
    [
        Panel(
            "Plasma",
            "raywei's bytes in each node's object store.",
            "bytes",
            "line",
            {"{{instance}}": _held("bytes", 'tier="plasma"')},
        ),
        Panel(
            "Disk",
            "The bytes of each node's artifacts. A node reports them only while its coordinator runs.",
            "bytes",
            "line",
            {"{{instance}}": _held("bytes", 'tier="file"')},
        ),
        Panel(
            "Evicted",
            "What left to make room, by `raywei evict`, or from plasma because it was idle.",
            "bytes",
            "bars",
            {"{{tier}}": _sum("tier", "evicted_bytes_total")},
        ),
    ],
    [
        Panel(
            "Versions loaded",
            "The numbers of the published versions that processes have just loaded or swapped in.",
            "none",
            "points",
            {"{{model}}, newest": _version("max"), "{{model}}, oldest": _version("min")},
        ),
        Panel(
            "Artifacts and leases",
            "On all nodes whose coordinator runs. An idle coordinator ends.",
            "short",
            "line",
            {"artifacts": f"sum({_held('artifacts')})", "leases": f"sum({_held('leases')})"},
        ),
        Panel(
            "Failures",
            "Why loads and prewarms got no lease, copies that were corrupt, and artifacts that never reached the disk.",
            "short",
            "bars",
            {
                "{{code}}": _sum("code", "failures_total"),
                "corrupt {{tier}}": _sum("tier", "corruptions_total"),
                "not persisted, {{code}}": _sum("code", "persistence_failures_total"),
            },
        ),
    ],
]


def dashboard() -> dict[str, Any]:
    placed = [
        (panel, {"x": column * _COLUMNS // len(line), "y": row * _HEIGHT, "w": _COLUMNS // len(line)})
        for row, line in enumerate(PANELS)
        for column, panel in enumerate(line)
    ]
    variables = [{"name": "datasource", "type": "datasource", "query": "prometheus", "refresh": 1}]
    variables += [_variable("SessionName", "SessionName"), _variable("Instance", "instance")]
    return {
        "uid": "rayweiDashboard",
        "title": "raywei",
        "schemaVersion": 27,
        "graphTooltip": 1,
        "time": {"from": "now-3h", "to": "now"},
        "templating": {"list": [*variables, _variable("Cluster", "ray_io_cluster")]},
        "panels": [_panel(number, panel, place) for number, (panel, place) in enumerate(placed, 1)],
    }


def _variable(name: str, label: str) -> dict[str, Any]:
    return {
        "name": name,
        "type": "query",
        "datasource": _DATA_SOURCE,
        "query": {"query": f"label_values(ray_raywei_artifacts, {label})", "refId": name},
        "refresh": 2,
        "multi": True,
        "includeAll": True,
        "allValue": ".*",  # which also matches where there is no such label, as outside KubeRay
        "current": {"text": ["All"], "value": ["$__all"]},
    }


def _panel(number: int, panel: Panel, place: dict[str, int]) -> dict[str, Any]:
    is_stat, stacking = panel.style == "stat", {"mode": "normal" if panel.style == "bars" else "none"}
    drawing = {} if is_stat else {"drawStyle": panel.style, "fillOpacity": 40, "stacking": stacking}
    targets = [
        {"refId": chr(ord("A") + index), "expr": query, "legendFormat": legend, "instant": is_stat}
        for index, (legend, query) in enumerate(panel.queries.items())
    ]
    return {
        "id": number,
        "type": "stat" if is_stat else "timeseries",
        "title": panel.title,
        "description": panel.description,
        "datasource": _DATA_SOURCE,
        "gridPos": place | {"h": _HEIGHT // 2 if is_stat else _HEIGHT},
        "interval": "1m",  # at least two of Ray's scrapes
        "fieldConfig": {"defaults": {"unit": panel.unit, "min": 0, "custom": drawing}, "overrides": []},
        "options": {"colorMode": "none"} if is_stat else {},
        "targets": targets,
    }
