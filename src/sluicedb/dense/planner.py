"""Pick the tier for a search from its size and from how many rows each screen has let through so far.

A plan changes the speed of a search, never its answer.
"""

import itertools
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from sluicedb.backends.protocols.backend import Backend, OffloadMode, Plan, SearchJob, Table, round_up
from sluicedb.core.bounds import Tier

HOPED_CANDIDATES = {Tier.INT4: 200, Tier.INT8: 5, Tier.FLOAT: 2}  # for each hit, until a search has shown better
INT4_RISK = 1.05  # its candidates, and so its time, vary most from query to query, so it must win by a margin
PILOT_BATCH = 4
PILOT_PAIRS = 2**26  # an untried screen meets a few queries first if a search has this many query-row pairs
QUICK_NS = 2_000_000
SAMPLED = 7  # one in this many quick searches has its candidates counted
PATIENCE = 32  # a screen that lost is tried again once others have run this many times as long as that would waste
LEAST_WASTE_NS = 500_000


@dataclass
class Record:
    """What one screen has let through, for similar searches."""

    average: float
    candidates: int  # the average as last planned with
    idle: float = 0.0  # how many retries the time since its last use would pay for


class Choice(NamedTuple):
    plan: Plan
    cost: float
    proven: bool  # its screen, if it has one, has met similar searches
    waste: dict[Tier, float]  # the time that trying another tier would lose, if its record is right


class Planner:
    """Shared by all searches of a table. Threads may race on it: the worst outcome is a stale plan."""

    def __init__(self, backend: Backend, table: Table) -> None:
        self._backend, self._spec = backend, table.spec
        self.tiers = (Tier.EXACT, Tier.FLOAT, *table.sketches)
        self._away = OffloadMode((table.vectors_on != "device") + (table.codes_on != "device"))
        self.pinned: Tier | None = None
        self._records: dict[tuple[object, ...], dict[Tier, Record]] = {}
        self._searches = itertools.count()
        self._choices: dict[SearchJob, Choice] = {}  # for both exact and rounded jobs

    def plan(self, job: SearchJob) -> Plan:
        return self._choice(job).plan if self.pinned is None else self._expect(job.rounded(), self.pinned)

    def tried(self, job: SearchJob, run: Callable[[SearchJob, Plan], float | None], always: bool = False) -> Plan:
        """A plan for a job. If a wrong guess would cost much, a few queries first run on any untried screen."""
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
        """As `tried`, and whether to count the search's candidates for `observe`, which means waiting for the device."""
        choice = self._choices.get(job)
        if choice is not None and choice.proven and self.pinned is None:
            plan, untried = choice.plan, False
        else:
            plan = self.tried(job, run)
            choice, untried = self._choice(job), self._untried(job, plan)
        return plan, untried or choice.cost > QUICK_NS or next(self._searches) % SAMPLED == 0

    def knows(self, job: SearchJob) -> bool:
        """Whether similar searches have run, and some screen let few rows through."""
        return any(record.candidates * 16 < job.eligible for record in list(self._similar(job).values()))

    def observe(self, job: SearchJob, plan: Plan, candidates: float | None) -> None:
        if candidates is None:
            return
        records, choice = self._similar(job), self._choice(job)
        for tier, other in list(records.items()):
            other.idle = 0.0 if tier == plan.tier else other.idle + choice.cost / choice.waste[tier]
            if other.idle > PATIENCE:
                records.pop(tier, None)
                self._choices = {}
        if plan.tier == Tier.EXACT:
            return
        record = records.get(plan.tier)
        average = candidates if record is None else record.average + (candidates - record.average) / 4
        if record is not None and record.candidates / 1.4 <= average + 1 <= record.candidates * 1.4:
            record.average = average
        else:
            records[plan.tier] = Record(average, round_up(round(average) + 1))
            self._choices = {}

    def _untried(self, job: SearchJob, plan: Plan) -> bool:
        return plan.tier != Tier.EXACT and plan.tier not in self._similar(job)

    def _similar(self, job: SearchJob) -> dict[Tier, Record]:
        if len(self._records) > 1024:
            self._records = {}
        # Less one, these have the same length for a job and for its rounding.
        key = (job.k - 1).bit_length(), (job.eligible - 1).bit_length(), job.rounded_threshold
        return self._records.setdefault(key, {})

    def _expect(self, job: SearchJob, tier: Tier) -> Plan:
        if tier == Tier.EXACT:
            return Plan(tier, job.eligible, self._away)
        record, hoped = self._similar(job).get(tier), HOPED_CANDIDATES[tier] * job.k
        if tier != Tier.INT4:  # fewer rows, and a larger k, leave a smaller multiple in reach
            hoped = min(hoped, 9 * job.k // 8 + 2 + min(job.eligible // 128, job.k // 4 + 5000))
        candidates = hoped if record is None else record.candidates
        if _is_large(job):  # a screen adds little to scoring every row, and saves much if the pilot was unlucky
            candidates = min(candidates, max(hoped, job.eligible // 4))
        return Plan(tier, min(job.eligible, candidates), self._away)

    def _choice(self, job: SearchJob) -> Choice:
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
        plans = [self._expect(job, tier) for tier in self.tiers]
        costs = [self._backend.cost(self._spec, job, plan) for plan in plans]
        costs = [cost * INT4_RISK if plan.tier == Tier.INT4 else cost for plan, cost in zip(plans, costs, strict=True)]
        least = min(costs)
        wastes = [cost * 4 * PILOT_BATCH / job.batch if _is_large(job) else cost - least for cost in costs]
        waste = {tier: max(lost, LEAST_WASTE_NS) for tier, lost in zip(self.tiers, wastes, strict=True)}
        best = plans[costs.index(least)]
        return Choice(best, least, not self._untried(job, best), waste)


def _is_large(job: SearchJob) -> bool:
    return job.batch > 4 * PILOT_BATCH and job.batch * job.eligible >= PILOT_PAIRS
