"""What is known of one child so far, from its events."""

from dataclasses import dataclass, field
from typing import Any

from distcompat.doctor.run.aborts import Kind
from distcompat.doctor.run.children import Event
from distcompat.doctor.run.stages import WITH_CALLS, Stage


@dataclass
class Progress:
    host: str = ""
    """The rank's host, which is empty until the rank has been heard from."""
    hello: dict[str, Any] = field(default_factory=dict)
    stage: str = ""
    """The stage that the child is in."""
    doing: str = ""
    """The sweep's call that it was last seen in."""
    results: dict[str, dict[str, Any]] = field(default_factory=dict)
    rows: dict[Any, dict[str, Any]] = field(default_factory=dict)
    """The sweep's rows so far, on rank 0."""
    attempt: int = 0
    error: str = ""
    """The exception that the child raised."""
    death: str = ""
    """How the child ended, if it did so without reporting."""
    has_crashed: bool = False
    """Whether the child died by its own doing, and was not killed from outside."""
    calls: list[Kind] = field(default_factory=list)
    """The guarded calls that had come back, and then the one in which the child died."""
    details: str = ""
    traceback: str = ""
    is_finished: bool = False
    is_silent: bool = False
    """Whether the rank's doctor has not been heard from for a while."""

    @property
    def has_failed(self) -> bool:
        return bool(self.error or self.death)

    @property
    def is_over(self) -> bool:
        return self.is_finished or self.has_failed

    @property
    def is_spare(self) -> bool:
        """Whether there was no device for this rank."""
        return bool(self.results.get(Stage.DEVICE, {}).get("spare"))

    def apply(self, event: Event) -> None:
        """Take in one of the child's events."""
        if event.get("attempt", self.attempt) != self.attempt:
            return  # It was on its way when the ranks were started again.
        match event["kind"]:
            case "hello":
                self.host, self.hello = str(event["host"]), event
            case "began":
                self.stage = event["stage"]
            case "ended":
                self.results[event["stage"]], self.stage = event["data"], ""
                self.host = event["data"].get("host") or self.host
            case "rows":
                for row in event["rows"]:
                    self.rows[row["collective"], row["op"], row["dtype"], row["bytes"]] = row
            case "failed":
                self.error, self.details = event["error"], event["details"]
            case "finished":
                self.is_finished = True
            case "traceback":
                self.traceback = event["text"] or self.traceback
                self.doing = event.get("doing", "")
            case "exited" if not self.is_over:
                self.details, self.death = event["output"], event["how"]
                self.has_crashed = event.get("crashed", False)
                self.calls = [Kind(*call) for call in event.get("calls", ())]
            case "exited" if self.error:
                self.details = f"{event['output']}\n{self.details}"

    def start_again(self, attempt: int, done: list[str]) -> None:
        """Forget the stages that the next attempt will repeat.

        The results up to the rendezvous stay, in case the time runs out before it gets that far.
        """
        results = {s: data for s, data in self.results.items() if s in done or s not in WITH_CALLS}
        fresh = Progress(self.host, self.hello, results=results, rows=self.rows, attempt=attempt)
        vars(self).update(vars(fresh))
