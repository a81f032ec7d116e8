"""`raywei ls` and `raywei status`."""

from __future__ import annotations

from typing import Any

import typer

from raywei.cli import output
from raywei.cli.artifacts import print_artifacts, print_leases
from raywei.cli.cluster import joined
from raywei.cli.common import Address, Json, Root, readable_root, reporting
from raywei.cli.output import age, say, table
from raywei.cli.slow_loads import print_starts
from raywei.common.progress import readable_progress, readable_size


def ls(root: Root = None, as_json: Json = False) -> None:
    """List the artifacts in this node's store."""
    from raywei.admin.status import describe_domain
    from raywei.settings import read_settings
    from raywei.store.roots import stores_in

    with reporting(as_json):
        folder = readable_root(read_settings(root=root))
        artifacts = [artifact for store in stores_in(folder) for artifact in describe_domain(store)["artifacts"]]
        if as_json:
            output.print_json({"root": folder, "artifacts": artifacts})
        elif not artifacts:
            say(f"No artifacts in {folder}, which is only this node's store. `raywei status` shows every node's.")
        elif any(artifact["domain_id"] != "node" for artifact in artifacts):
            print_artifacts(artifacts, {"DOMAIN": lambda artifact: artifact["domain_id"]})
        else:
            print_artifacts(artifacts, {})


def status(root: Root = None, address: Address = None, as_json: Json = False) -> None:
    """Show every node's store, and why starts were slow.

    That is its limits, artifacts, lease holders and latest slow starts, and the open elections and cohorts.
    """
    from raywei.admin.holders import name_holders
    from raywei.admin.status import describe_domains, describe_elections_and_cohorts
    from raywei.settings import read_settings

    with reporting(as_json):
        settings = read_settings(root=root, address=address)
        folder = readable_root(settings)
        with joined(settings.address) as cluster:
            domains, problems = describe_domains(folder)
            name_holders(domains)
            elections, cohorts = describe_elections_and_cohorts(domains) if cluster else ([], [])
        result = {
            "cluster": cluster,
            "domains": domains,
            "elections": elections,
            "cohorts": cohorts,
            "problems": problems,
        }
        (output.print_json if as_json else _print_status)(result)
    if problems:
        raise typer.Exit(1)


def _print_status(result: dict[str, Any]) -> None:
    say(f"Ray cluster: {result['cluster'] or 'none'}")
    if not (result["domains"] or result["problems"]):
        say("No store yet. `raywei prewarm` or the first load creates one.")
    for domain in result["domains"]:
        say()
        _print_domain(domain)
    if elections := result["elections"]:
        say()
        rows = [
            (x["purpose"], x["keys"][0][:12], len(x["keys"]), _process(x), x["waiting"], _progress(x))
            for x in elections
        ]
        table(("ELECTED TO", "KEY", "KEYS", "PROCESS", "WAITING", "PROGRESS"), rows)
    for cohort in result["cohorts"]:
        say()
        missing = ", ".join(map(str, cohort["missing_ranks"]))
        say(f"Cohort {cohort['id']}" + (f" waits for rank {missing}" if missing else ""), style="bold")
        table(("RANK", "PROCESS", "PROGRESS"), [(x["rank"], _process(x), _progress(x)) for x in cohort["members"]])
    print_starts([start | {"host": domain["host"]} for domain in result["domains"] for start in domain["slow_starts"]])
    for problem in result["problems"]:
        output.error(problem)


def _print_domain(domain: dict[str, Any]) -> None:
    used, free = readable_size(domain["store_bytes"]), readable_size(domain["filesystem_free_bytes"])
    nodes, is_numa = "".join(f" ({node[:8]})" for node in domain["nodes"]), domain["scope"] == "numa"
    say(f"{output.store_name(domain)}{nodes}" + f", NUMA domain {domain['domain_id']}" * is_numa, style="bold")
    if "as_of" in domain:
        say(f"This is its answer of {age(domain['as_of'])} ago. The node is idle, and asking would delay its removal.")
    say(f"{used} stored, {free} free on {domain['filesystem_type']}")
    say(_limits(domain))
    pids = [f"pid {coordinator['pid']}, up {age(coordinator['since'])}" for coordinator in domain["coordinators"]]
    is_silent = pids and domain["nodes"] and domain["reported_by"] != "coordinator"
    say(f"Coordinator: {'; '.join(pids) or 'not running'}" + (", and not answering" if is_silent else ""))
    if domain["artifacts"]:
        print_artifacts(domain["artifacts"], {"ON ITS NODE": _residency} if is_numa else {})
    else:
        say(f"No artifacts in {domain['root']}")
    if leases := domain["leases"]:
        print_leases("LEASE ON", [(lease["key"][:12], lease) for lease in leases])
    if candidates := domain["candidates"]:
        rows = [(_wanted(x), x["pid"], x["program"], x["work"], age(x["since"])) for x in candidates]
        table(("WANTED", "PID", "PROGRAM", "ROLE", "FOR"), rows)


def _limits(domain: dict[str, Any]) -> str:
    forms = {"max_store_bytes": "{} in all", "max_artifact_bytes": "{} an artifact", "min_free_bytes": "{} kept free"}
    limits = [form.format(readable_size(domain[name])) for name, form in forms.items() if domain[name]]
    eviction, rate = domain["eviction"], domain["scrub_bytes_per_second"]
    if eviction != "none" and domain["keep_free_fraction"]:
        eviction += f", to keep {domain['keep_free_fraction']:.0%} of the disk free"
    scrub = f" Scrub: {readable_size(rate)}/s." if rate else ""
    return f"Limits: {', '.join(limits) or 'none'}. Eviction: {eviction}.{scrub}"


def _residency(artifact: dict[str, Any]) -> str | None:
    return None if artifact["numa_residency"] is None else f"{artifact['numa_residency']:.0%}"


def _wanted(candidate: dict[str, Any]) -> str:
    if "cohort" in candidate:
        return f"{candidate['cohort']}, rank {candidate['rank']}"
    return f"{candidate['key']:.12}" if "key" in candidate else "a fingerprint"


def _process(party: dict[str, Any]) -> str:
    return f"{party['pid']} on {output.node_name(party['host'], party['node'])}"


def _progress(party: dict[str, Any]) -> str:
    return readable_progress(party["doing"], party["done"], party["total"])
