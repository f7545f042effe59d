"""The report of ``check``."""

from typing import Literal

from pydantic import Field

from depara.core.records import Record
from depara.options.base import HeadTask
from depara.reports.base import Report
from depara.reports.view import Table, View
from depara.tasks import TASKS


class Condition(Record):
    """The result of one checked condition."""

    name: str
    met: bool
    detail: str

    @classmethod
    def from_unfinished_run(cls, directory: str) -> Condition:
        """Create the unmet condition for a report on the unfinished run in ``directory``."""
        detail = f"{directory} is unfinished. Repeat its command to resume it"
        return cls(name="training has finished", met=False, detail=detail)


class Change(Record):
    """A candidate's score or a class's recall, in the baseline and now. Null where it is absent."""

    candidate: str
    before: float | None
    after: float | None
    verdict: Literal["same", "dropped", "rose", "missing", "new"]


class CheckReport(Report):
    """Whether a CI job should pass."""

    command: Literal["check"] = "check"
    subject: Literal["ranking", "evaluation"] = "ranking"
    task: HeadTask | None = None
    """The task type of an evaluation. Null for a ranking."""
    passed: bool
    conditions: list[Condition]
    changes: list[Change]

    next_command: str = Field(default="", exclude=True)

    dataframe_field = "conditions"

    def build_view(self) -> View:
        conditions = self.conditions
        changes = self.changes
        condition_columns = {
            "result": ["ok" if condition.met else "FAILED" for condition in conditions],
            "condition": [condition.name for condition in conditions],
            "detail": [condition.detail for condition in conditions],
        }
        heading = "candidate" if self.subject == "ranking" else "figure"
        format_value = TASKS[self.task]().format_metric if self.task else "{:.4f}".format

        def format_signed(change: float) -> str:
            return f"+{format_value(change)}" if change >= 0 else format_value(change)

        change_columns = {
            heading: [change.candidate for change in changes],
            "baseline": ["" if c.before is None else format_value(c.before) for c in changes],
            "now": ["" if c.after is None else format_value(c.after) for c in changes],
            "change": [
                "" if c.before is None or c.after is None else format_signed(c.after - c.before)
                for c in changes
            ],
            "verdict": ["no clear change" if c.verdict == "same" else c.verdict for c in changes],
        }
        tables = [Table(condition_columns, left_aligned=tuple(condition_columns))]
        tables += [Table(change_columns, left_aligned=(heading, "verdict"))] if changes else []
        unmet_count = sum(not condition.met for condition in conditions)
        return View(
            title=f"Check of the {self.subject}",
            tables=tables,
            conclusion=f"Failed: {unmet_count} of {len(conditions)} not met."
            if unmet_count
            else "Passed.",
            next_command=self.next_command,
        )
