"""Choose the tier for a search, from its size and from how many candidates each screen has let through so far.

The backend estimates each tier's time from an expected number of candidates. That number starts as a guess, and is
replaced by measurements: of a pilot of a few queries before a large search, and of a sample of the searches themselves.
A screen that lost is forgotten after a while, so that a few hard queries do not rule it out for good. A plan changes
the speed of a search, never its answer.
"""

import itertools
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from sluicedb.backends.protocols.backend import Backend, OffloadMode, Plan, SearchJob, Table, round_up
from sluicedb.core.bounds import Tier

INITIAL_CANDIDATES = {Tier.INT4: 200, Tier.INT8: 5, Tier.FLOAT: 2}  # assumed for each hit, until measured
INT4_RISK = 1.05  # its candidates, and so its time, vary most from query to query, so it must win by a margin
PILOT_BATCH = 4
PILOT_PAIRS = 2**26  # an untried screen meets a few queries first if a search has this many query-row pairs
QUICK_NS = 2_000_000
COUNT_EVERY = 7  # one in this many quick searches has its candidates counted
RETRY_AFTER = 32  # a screen that lost is tried again once others have run this many times as long as that would waste
MIN_WASTE_NS = 500_000


@dataclass
class ScreenHistory:
    """How many candidates one screen has let through, in searches of about one size."""

    average: float  # a moving average of the candidates for each query
    candidates: int  # the average as last planned with
    idle: float = 0.0  # how many retries the time since its last use would pay for


class Choice(NamedTuple):
    """The cheapest plan for a job, with its estimated nanoseconds."""

    plan: Plan
    cost: float
    proven: bool  # its screen, if it has one, has met similar searches
    waste: dict[Tier, float]  # the time that trying another tier would lose, if its history is right


class Planner:
    """Shared by all searches of a table. Threads may race on it: the worst outcome is a stale plan."""

    def __init__(self, backend: Backend, table: Table) -> None:
        self._backend, self._spec = backend, table.spec
        self.tiers = (Tier.EXACT, Tier.FLOAT, *table.sketches)
        self._offload = OffloadMode((table.vectors_on != "device") + (table.codes_on != "device"))
        self.pinned: Tier | None = None
        self._histories: dict[tuple[object, ...], dict[Tier, ScreenHistory]] = {}
        self._searches = itertools.count()
        self._choices: dict[SearchJob, Choice] = {}  # for both exact and rounded jobs

    def plan(self, job: SearchJob) -> Plan:
        """The cheapest plan on what is known so far, unless a tier is pinned."""
        return self._choice(job).plan if self.pinned is None else self._plan_for(job.rounded(), self.pinned)

    def plan_with_pilot(
        self, job: SearchJob, run: Callable[[SearchJob, Plan], float | None], always: bool = False
    ) -> Plan:
        """Plan a job. If it is large, or with `always`, first `run` a few queries on any untried screen."""
        plan = self.plan(job)
        if always or _is_large(job):
            pilot = job._replace(batch=min(job.batch, PILOT_BATCH))
            for _ in self.tiers:
                if not self._untried(job, plan):
                    break
                self.observe(pilot, plan, run(pilot, plan))
                plan = self.plan(job)
        return plan

    def begin(self, job: SearchJob, run: Callable[[SearchJob, Plan], float | None]) -> tuple[Plan, bool]:
        """As `plan_with_pilot`, and say whether to count the candidates, which means waiting for the device."""
        choice = self._choices.get(job)
        if choice is not None and choice.proven and self.pinned is None:
            plan, untried = choice.plan, False
        else:
            plan = self.plan_with_pilot(job, run)
            choice, untried = self._choice(job), self._untried(job, plan)
        return plan, untried or choice.cost > QUICK_NS or next(self._searches) % COUNT_EVERY == 0

    def expects_few_candidates(self, job: SearchJob) -> bool:
        """Whether some screen has let under a sixteenth of the rows through in similar searches."""
        return any(history.candidates * 16 < job.eligible for history in list(self._similar(job).values()))

    def observe(self, job: SearchJob, plan: Plan, candidates: float | None) -> None:
        """Record a search's mean number of candidates, if counted, and age the other screens' histories."""
        if candidates is None:
            return
        histories, choice = self._similar(job), self._choice(job)
        for tier, other in list(histories.items()):
            other.idle = 0.0 if tier == plan.tier else other.idle + choice.cost / choice.waste[tier]
            if other.idle > RETRY_AFTER:
                histories.pop(tier, None)
                self._choices = {}
        if plan.tier == Tier.EXACT:
            return
        history = histories.get(plan.tier)
        average = candidates if history is None else history.average + (candidates - history.average) / 4
        if history is not None and history.candidates / 1.4 <= average + 1 <= history.candidates * 1.4:
            history.average = average
        else:
            histories[plan.tier] = ScreenHistory(average, round_up(round(average) + 1))
            self._choices = {}

    def _untried(self, job: SearchJob, plan: Plan) -> bool:
        return plan.tier != Tier.EXACT and plan.tier not in self._similar(job)

    def _similar(self, job: SearchJob) -> dict[Tier, ScreenHistory]:
        """The histories of searches whose k and eligible rows are within a factor of two of this one's."""
        if len(self._histories) > 1024:
            self._histories = {}
        # Less one, these have the same length for a job and for its rounding.
        key = (job.k - 1).bit_length(), (job.eligible - 1).bit_length(), job.rounded_threshold
        return self._histories.setdefault(key, {})

    def _plan_for(self, job: SearchJob, tier: Tier) -> Plan:
        """A plan for one tier, with the number of candidates to expect from it."""
        if tier == Tier.EXACT:
            return Plan(tier, job.eligible, self._offload)
        history, initial = self._similar(job).get(tier), INITIAL_CANDIDATES[tier] * job.k
        if tier != Tier.INT4:  # fewer rows, and a larger k, leave a smaller multiple in reach
            initial = min(initial, 9 * job.k // 8 + 2 + min(job.eligible // 128, job.k // 4 + 5000))
        candidates = initial if history is None else history.candidates
        if _is_large(job):  # a screen adds little to scoring every row, and saves much if the pilot was unlucky
            candidates = min(candidates, max(initial, job.eligible // 4))
        return Plan(tier, min(job.eligible, candidates), self._offload)

    def _choice(self, job: SearchJob) -> Choice:
        """`_compare`, cached."""
        choices = self._choices
        choice = choices.get(job)
        if choice is None:
            rounded = job.rounded()
            choice = choices.get(rounded) or self._compare(rounded)
            if len(choices) > 1024:
                choices.clear()
            choices[job] = choices[rounded] = choice
        return choice

    def _compare(self, job: SearchJob) -> Choice:
        """Estimate every tier's time, and take the lowest."""
        plans = [self._plan_for(job, tier) for tier in self.tiers]
        costs = [self._backend.cost(self._spec, job, plan) for plan in plans]
        costs = [cost * INT4_RISK if plan.tier == Tier.INT4 else cost for plan, cost in zip(plans, costs, strict=True)]
        cheapest = min(costs)
        wastes = [cost * 4 * PILOT_BATCH / job.batch if _is_large(job) else cost - cheapest for cost in costs]
        waste = {tier: max(lost, MIN_WASTE_NS) for tier, lost in zip(self.tiers, wastes, strict=True)}
        best = plans[costs.index(cheapest)]
        return Choice(best, cheapest, not self._untried(job, best), waste)


def _is_large(job: SearchJob) -> bool:
    return job.batch > 4 * PILOT_BATCH and job.batch * job.eligible >= PILOT_PAIRS
