"""Turning what the child processes did into checks and findings. Pure."""

from collections.abc import Collection, Iterator, Mapping

from distcompat.doctor.checks import cures, privacy, timing_findings
from distcompat.doctor.checks.naming import Ranks, grouped, where
from distcompat.doctor.report.model import Check, DoctorReport, Finding, Outcome, Severity
from distcompat.doctor.run.aborts import Losses
from distcompat.doctor.run.children import STOPPED
from distcompat.doctor.run.progress import Progress
from distcompat.doctor.run.relay import Process
from distcompat.doctor.run.stages import NO_SUCH_BACKEND, Stage
from distcompat.doctor.sweep import findings as sweep_findings
from distcompat.environment.secrets import clean
from distcompat.errors import counted, name_ranks

_MOST_TRACEBACKS = 8


def skip_stages(report: DoctorReport, reason: str) -> None:
    report.checks += [Check(stage, Outcome.SKIPPED, reason) for stage in Stage]


def judge_import(report: DoctorReport, module: str, progress: Progress) -> None:
    """Add the check on the import of one of torch's extensions."""
    name = f"import {module}"
    if Stage.IMPORT not in progress.results:
        report.checks.append(Check(name, Outcome.SKIPPED, "torch itself did not import"))
    elif progress.is_finished:
        report.checks.append(Check(name, Outcome.PASSED))
    else:
        what = what_happened(progress)
        report.checks.append(Check(name, Outcome.FAILED, what))
        fix = cures.known([progress]) or f"Uninstall {module}, or install the one for this torch."
        report.add(
            Finding("import-failed", Severity.ERROR, f"`{name}` {what}{_last_words(progress)}", fix)
        )
        report.tracebacks.update({name: _short(progress.traceback)} if progress.traceback else {})


def judge_ranks(
    report: DoctorReport, ranks: Ranks, was_terminated: bool, crashed_in: Collection[str]
) -> None:
    """Add a check for each stage, and findings for the first stage that some rank did not pass."""
    ranks = {
        rank: progress for rank, progress in ranks.items() if rank == 0 or not progress.is_spare
    }
    absent = [rank for rank, progress in ranks.items() if not progress.host]
    present = {rank: progress for rank, progress in ranks.items() if progress.host}
    sweep_findings.judge(report, ranks)
    timing_findings.judge(report, present)
    blocked = ""
    for stage in dict.fromkeys(filter(None, [*ranks[0].results, ranks[0].stage, *Stage])):
        late = {rank: p for rank, p in present.items() if stage not in p.results}
        if blocked:
            report.checks.append(Check(stage, Outcome.SKIPPED, blocked))
        elif late or (absent and stage == Stage.RENDEZVOUS):
            blocked = f"{stage} did not pass"
            report.checks.append(Check(stage, Outcome.FAILED))
            report.add(*_failures(stage, late, ranks, was_terminated))
        elif reason := ranks[0].results[stage].get("skipped"):
            blocked = reason if stage == Stage.DEVICE else ""
            report.checks.append(Check(stage, Outcome.SKIPPED, reason))
        elif stage in crashed_in:
            details = (
                "a rank crashed, and all began again",
                _finished(report, stage, present).detail,
            )
            report.checks.append(Check(stage, Outcome.FAILED, "; ".join(filter(None, details))))
        else:
            report.checks.append(_finished(report, stage, present))
    if absent:
        message = f"{where(absent, ranks)} never reached rank 0, so the rendezvous cannot finish."
        report.add(Finding("ranks-missing", Severity.ERROR, message, cures.MEETING))
    tracebacks = grouped(present, lambda p: "" if p.is_finished else _short(p.traceback))
    rarest = sorted(filter(None, tracebacks), key=lambda traceback: len(tracebacks[traceback]))
    report.tracebacks |= {where(tracebacks[one], ranks): one for one in rarest[:_MOST_TRACEBACKS]}


def _finished(report: DoctorReport, stage: str, ranks: Ranks) -> Check:
    """Return the check of a stage that every rank has finished, which may still have failed."""
    data, detail, trouble = ranks[0].results[stage], "", ""
    if stage == Stage.DEVICE:
        detail = f"{data['backend']} on {data.get('platform') or data['device']}"
        if any(finding.id == "no-device" for finding in report.findings):
            trouble = f"{detail}; see no-device"
    elif stage == Stage.RENDEZVOUS:
        detail = f"{counted(data['ranks'], 'rank')} on {counted(data['nodes'], 'node')}"
        if not (ranks[0].hello or ranks[0].results[Stage.DEVICE]["has_store"]):
            detail += "; for more, start the doctor with mpiexec"
    elif stage in (Stage.WITHIN, Stage.ACROSS):
        wrong = {r: text for r, p in ranks.items() if (text := p.results[stage].get("wrong"))}
        trouble = "wrong values" if wrong else ""
        if wrong and not sweep_findings.wrong_calls(report):
            message = f"At the stage `{stage}`, {where(wrong, ranks)} got wrong values: "
            message += f"{next(iter(wrong.values()))}."
            report.add(Finding("stage-failed", Severity.ERROR, message, sweep_findings.TELL))
    elif stage in (Stage.SWEEP, Stage.ISOLATION):
        return sweep_findings.check(report, stage, data)
    elif stage == Stage.PROBE:
        detail, trouble = data.get("detail", ""), "see probe-failed" if "failed" in data else ""
    elif stage == Stage.FSDP2:
        error = max(progress.results[stage].get("error", 0) for progress in ranks.values())
        detail = f"with distcompat, within {error:.0e} of a single process"
    elif stage == Stage.TIMING:
        slow = [f.id for f in report.findings if f.id.startswith(("slow-", "long-tail"))]
        trouble = f"see {', '.join(dict.fromkeys(slow))}" if slow else ""
    return Check(stage, Outcome.FAILED if trouble else Outcome.PASSED, trouble or detail)


def _failures(stage: str, late: Ranks, ranks: Ranks, was_terminated: bool) -> Iterator[Finding]:
    fix = cures.of_a_stage(stage, late.values(), ranks)
    # A rank that is gone is the cause, at whatever stage it went. The others only noticed.
    gone = {rank: p for rank, p in ranks.items() if p.death or (p.is_silent and not p.is_over)}
    for what, members in grouped({**gone, **late}, what_happened).items():
        first = ranks[members[0]]
        id = _failure_id(first.stage or stage, first)
        if id == "stage-stuck" and was_terminated:
            what = "had not finished when the launcher ended the job"
        call = f" ({first.doing})" if first.doing else ""
        message = f"At the stage `{first.stage or stage}`{call}, {_said_of(members, ranks, what)}"
        yield Finding(id, Severity.ERROR, f"{message}{_last_words(first)}", fix)


def _failure_id(stage: str, progress: Progress) -> str:
    if not progress.has_failed:
        return "ranks-missing" if progress.is_silent else "stage-stuck"
    if stage == Stage.IMPORT:
        is_missing = progress.error.endswith("No module named 'torch'")
        return "torch-missing" if is_missing else "torch-broken"
    if stage.startswith("import "):
        return "import-failed"
    if NO_SUCH_BACKEND in progress.error:
        return "backend-missing"
    return "rank-died" if progress.death else "stage-failed"


def crashes(first_crash: Ranks, losses: Losses) -> Iterator[Finding]:
    """Yield a finding on the crashes after which the ranks were started again."""
    for what, members in list(grouped(first_crash, what_happened).items())[:1]:
        first = first_crash[members[0]]
        began = f"At the stage `{first.stage}`, {_said_of(members, first_crash, what)}"
        began += _last_words(first).rstrip(".") + "."
        if losses.left_out:
            calls = "; ".join(map(str, losses.left_out))
            yield Finding(
                "backend-aborts",
                Severity.ERROR,
                f"These calls abort, so they were left out and count as refused: {calls}. {began}",
                "Avoid them, and send the backend's vendor this report, with --markdown. A job's "
                "own probe may make them too, unless DISTCOMPAT_PROBE=0 is set.",
            )
        else:
            fix = cures.of_a_stage(first.stage, [first], first_crash)
            yield Finding("rank-died", Severity.ERROR, f"{began} No one call is to blame.", fix)


def rivals(claims: Mapping[int, list[Process]]) -> Iterator[Finding]:
    """Yield one finding for all the ranks that more than one process has claimed."""
    if shared := sorted(rank for rank, processes in claims.items() if len(processes) > 1):
        processes = claims[shared[0]]
        names = " and ".join(f"process {one.pid} on {one.host}" for one in processes[:3])
        count = "Two" if len(processes) == 2 else len(processes)
        message = f"{count} processes claim rank {shared[0]}: {names}."
        if shared[1:]:
            message += f" The same goes for {name_ranks(shared[1:])}."
        fix = "Give each process its own RANK, and each node its own node rank."
        yield Finding("rank-claimed-twice", Severity.ERROR, message, fix)


def garbled(members: set[int], ranks: Ranks) -> Iterator[Finding]:
    """Yield a finding on the ranks whose messages rank 0 could not read."""
    if members:
        message = f"Rank 0 has dropped malformed messages from {where(members, ranks)}."
        fix = "Install the same release of distcompat on every node."
        yield Finding("message-dropped", Severity.WARNING, message, fix)


def what_happened(progress: Progress) -> str:
    """Say how a rank failed, in words that follow its name."""
    if progress.has_failed:
        return progress.death or f"raised {progress.error.rstrip('.')}"
    if progress.is_silent:
        return "went silent: stopped, or cut off from rank 0"
    is_stopped = progress.traceback == STOPPED
    return "was stopped by a signal" if is_stopped else "did not finish in time"


def _said_of(members: list[int], ranks: Ranks, what: str) -> str:
    if len(members) > 1 and what.startswith("was "):
        what = what.replace("was", "were", 1).replace("its doctor", "their doctors")
    return f"{where(members, ranks)} {what}"


def _last_words(progress: Progress) -> str:
    lines = progress.details.strip().splitlines()
    return f". Its last output: {clean(lines[-1])[:200]}" if progress.death and lines else "."


def _short(traceback: str) -> str:
    """Return the last thread's innermost frames.

    Addresses are left out, so that equal tracebacks can be shown once.
    """
    frames = traceback.strip().split("\n\n")
    main = next((part for part in reversed(frames) if "  File " in part), frames[-1])
    lines = [
        line.strip()
        for line in main.splitlines()
        if "hread 0x" not in line and "<frozen" not in line
    ]
    return "\n".join(lines[:8])


def differences(ranks: Ranks) -> Iterator[Finding]:
    """Yield a finding for each version or variable that differs between the ranks."""
    heard = {rank: progress for rank, progress in ranks.items() if progress.hello}
    for kind, fix in (
        ("versions", "Load the same environment on every node."),
        ("variables", "Set it alike on every rank; a launcher may need it passed on."),
    ):
        for name in sorted({name for progress in heard.values() for name in progress.hello[kind]}):
            values = grouped(heard, lambda p: p.hello[kind].get(name, "unset"))  # noqa: B023
            if len(values) > 1 and not (kind == "variables" and privacy.differs_by_rank(name)):
                sides = [f"{value} on {where(members, ranks)}" for value, members in values.items()]
                severity = (
                    Severity.ERROR if name in ("distcompat", "WORLD_SIZE") else Severity.WARNING
                )
                yield Finding(
                    f"{kind}-differ", severity, f"{name} differs: {'; '.join(sides[:6])}.", fix
                )
