"""The unit of work of a search, which is one model's run, and the results of all runs."""

from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace

from depara.core.arrays import Mask
from depara.core.deadline import Deadline, DeadlineExceededError
from depara.core.model_spec import ModelSpec
from depara.engine.pipeline import Engine
from depara.engine.requests import ExtractionResult, Job
from depara.errors import ModelError
from depara.ranking.budget import Trial
from depara.ranking.rows import (
    ClassifierRanking,
    rank_classifiers,
)
from depara.ranking.scoring import ModelScorer, ScoredModel


@dataclass
class ModelRun:
    """The work on one trial: a loaded model, and the rounds to score it in."""

    trial: Trial
    scorers: Sequence[ModelScorer]
    """The scorer of each round. Each has the images of the one before, and more."""
    deadline: Deadline
    job: Job
    active: Mask
    """The comparisons in which the model has not been pruned."""
    results: dict[str, ScoredModel]
    """Where the last round's result is stored, by label."""
    extraction: ExtractionResult | ModelError | None = None
    """The latest extraction, whose rows are not computed again."""
    scored: list[ScoredModel] = field(default_factory=list)
    """The result of each completed round."""
    is_first_pass: bool = False
    """Whether this is the model's first run, as a candidate."""

    @property
    def is_required(self) -> bool:
        """Whether the next round must finish despite the deadline, as no result exists yet."""
        return self.is_first_pass and not (self.scored or self.results)

    def build_job(self, scorer: ModelScorer) -> Job:
        """Build the job that extracts what ``scorer`` needs."""
        extraction = self.extraction
        return replace(
            self.job,
            requests=scorer.requests,
            precomputed=extraction.values if isinstance(extraction, ExtractionResult) else {},
            deadline=Deadline() if self.is_required else self.deadline,
        )

    def extract_features(self, scorer: ModelScorer, engine: Engine) -> ExtractionResult:
        """Extract the arrays that ``scorer`` needs. The model is loaded unless all are cached."""
        if isinstance(self.extraction, ModelError):
            raise self.extraction
        if not (self.extraction and tuple(self.extraction.values) == scorer.requests):
            self.extraction = engine.extract(self.build_job(scorer))
        return self.extraction


def start_runs(runs: Iterable[ModelRun], engine: Engine) -> Iterator[ModelRun]:
    """Yield ``runs``. On a cluster, the first rounds of the next ones are already extracting."""
    if not engine.executor.lookahead:
        yield from runs
        return
    started = deque[ModelRun]()

    def iter_jobs() -> Iterator[Job]:
        for run in runs:
            started.append(run)
            yield run.build_job(run.scorers[0])

    with suppress(DeadlineExceededError):
        for extraction in engine.extract_all(iter_jobs()):
            started[0].extraction = extraction
            yield started.popleft()


@dataclass
class Results:
    """Scored models by label, in the first round and on all the images."""

    first_round: dict[str, ScoredModel] = field(default_factory=dict)
    finalists: dict[str, ScoredModel] = field(default_factory=dict)

    @property
    def final_round(self) -> list[ScoredModel]:
        """The models that were scored on the most images."""
        models = (self.first_round | self.finalists).values()
        image_count = max(len(model.probe.sample) for model in models)
        return [model for model in models if len(model.probe.sample) == image_count]

    def rank(self) -> ClassifierRanking:
        """Rank the models as classifiers."""
        return rank_classifiers(list(self.first_round.values()), self.final_round)

    def remove(self, spec: ModelSpec) -> None:
        """Remove the results of the trial ``spec``."""
        for models in (self.first_round, self.finalists):
            for label in [label for label, model in models.items() if model.trial.spec == spec]:
                del models[label]
