"""Choose the tier for a search, from its size and from how many candidates each screen has let through so far.

The backend estimates each tier's time from an expected number of candidates. That number starts as a guess, and is
replaced by measurements: of a pilot of a few queries before a large search, and of a sample of the searches themselves.
A screen that lost is forgotten after a while, so that a few hard queries do not rule it out for good. A plan changes
the speed of a search, never its answer.

A PCA tier lets a few queries through with most of the rows. It gives those up, and they are searched again under a
*fallback* planner, which has only the wider tiers, and histories of its own.
"""

import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from sluicedb.backends.protocols.backend import Backend, OffloadMode, Plan, SearchJob, Table, round_up
from sluicedb.core.bounds import PCA_TIERS, Tier
from sluicedb.core.sizes import power_of_two
from sluicedb.dense.placement import is_offloaded

# The candidates that are assumed for each hit, until they are measured.
INITIAL_CANDIDATES = {Tier.INT4: 200, Tier.INT8: 5, Tier.FLOAT: 2, Tier.BYTES: 3, Tier.BITS: 2}
PCA_GROWTH = 20  # a PCA tier is assumed to pass e times more for each 1/20 of the squared norm in its tail
INT4_RISK = 1.05  # its candidates, and so its time, vary most from query to query, so it must win by a margin
PILOT_BATCH = 4
PILOT_PAIRS = 2**26  # an untried screen meets a few queries first if a search has this many query-row pairs
QUICK_NS = 2_000_000
COUNT_EVERY = 7  # one in this many quick searches has its candidates counted
RETRY_AFTER = 32  # a screen that lost is tried again once others have run this many times as long as that would waste
MIN_WASTE_NS = 500_000
TELLING_BATCH = 256  # a search of this many queries counts for as much as all those before it
# A query is given up if its candidates would cost more than a wider screen. That takes a share of the rows which is
# smaller in a large batch, whose hard queries share the cost of reading them again.
GIVE_UP_SHARES, GIVE_UP_BATCH = (1 / 256, 1 / 16), 256
GIVE_UP_PER_HIT = 200  # but no query is given up for fewer candidates than this


class Measurement(NamedTuple):
    """How one search's screen did."""

    candidates: float  # the mean number for a query
    given_up: float = 0.0  # the share of the queries


Pilot = Callable[[SearchJob, Plan], Measurement]


@dataclass
class ScreenHistory:
    """How many candidates one screen has let through, in searches of about one size."""

    average: Measurement  # a moving average
    candidates: int  # its candidates, as last planned with
    given_up: float  # and its share of queries given up
    batch: int  # of the last search that was measured
    idle: float = 0.0  # how many retries the time since its last use would pay for


class Choice(NamedTuple):
    """The cheapest plan for a job, with its estimated nanoseconds."""

    plan: Plan
    cost: float
    proven: bool  # its screen, if it has one, has met similar searches
    waste: dict[Tier, float]  # the time that trying another tier would lose, if its history is right


class Planner:
    """Shared by all searches of a table. Threads may race on it: the worst outcome is a stale plan."""

    def __init__(self, backend: Backend, table: Table, after: Tier = Tier.EXACT) -> None:
        """PCA tiers up to `after` are left out."""
        self._backend, self._spec, self._basis = backend, table.spec, table.pca.basis if table.pca else None
        projected = [tier for tier in (self._basis.planes if self._basis else ()) if tier > after]
        unsketched = Tier.BITS if table.spec.metric == "hamming" else Tier.FLOAT
        self.tiers = (Tier.EXACT, unsketched, *table.sketches, *projected)
        self._sketched = tuple((tier, table.planes_of(tier)) for tier in self.tiers[2:])
        self.fallbacks = {tier: Planner(backend, table, tier) for tier in projected}
        self._offload = OffloadMode(is_offloaded(backend, table) + (table.codes_on != "device"))
        self.pinned: Tier | None = None
        self._histories: dict[tuple[object, ...], dict[Tier, ScreenHistory]] = {}
        self._searches = itertools.count()
        self._choices: dict[SearchJob, Choice] = {}  # for both exact and rounded jobs

    def plan(self, job: SearchJob) -> Plan:
        """The cheapest plan on what is known so far, unless a tier is pinned."""
        if self.pinned is None:
            return self._choice(job).plan
        return self._plan_for(job.rounded(), self.pinned)._replace(limit=0)

    def plan_with_pilot(self, job: SearchJob, run: Pilot, always: bool = False) -> Plan:
        """Plan a job. If it is large, or with `always`, first `run` a few queries on any untried screen."""
        plan = self.plan(job)
        if always or _is_large(job):
            pilot = job._replace(batch=min(job.batch, PILOT_BATCH))
            for _ in self.tiers:
                if not self._untried(job, plan):
                    break
                self._record(job, plan, run(pilot, plan), pilot)
                plan = self.plan(job)
        return plan

    def begin(self, job: SearchJob, run: Pilot) -> tuple[Plan, bool]:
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

    def observe(self, job: SearchJob, plan: Plan, measured: Measurement) -> None:
        """Record how a search's screen did, and age the other screens' histories."""
        self._record(job, plan, measured, job)

    def _record(self, job: SearchJob, plan: Plan, measured: Measurement, run: SearchJob) -> None:
        """`observe`, where the search that was `run` may have been a pilot for the job."""
        histories, choice = self._similar(job), self._choice(run)
        for tier, other in list(histories.items()):
            other.idle = 0.0 if tier == plan.tier else other.idle + choice.cost / choice.waste[tier]
            if other.idle > RETRY_AFTER:
                histories.pop(tier, None)
                self._choices = {}
        if plan.tier == Tier.EXACT:
            return
        history = histories.get(plan.tier)
        if history is not None:
            projected = plan.tier in PCA_TIERS  # whose candidates vary so much that it would be planned anew each time
            weight = max(1 / 16 if projected else 1 / 4, run.batch / (run.batch + TELLING_BATCH))
            pairs = zip(history.average, measured, strict=True)
            measured = Measurement(*(before + (now - before) * weight for before, now in pairs))
            change = 2 if projected and run.batch <= GIVE_UP_BATCH else 1.4
            similar = history.candidates / change <= measured.candidates + 1 <= history.candidates * change
            if similar and abs(measured.given_up - history.given_up) < 0.02 and run.batch <= 4 * history.batch:
                history.average = measured
                return
        candidates = round_up(round(measured.candidates) + 1)
        histories[plan.tier], self._choices = ScreenHistory(measured, candidates, measured.given_up, run.batch), {}

    def _untried(self, job: SearchJob, plan: Plan) -> bool:
        return plan.tier != Tier.EXACT and plan.tier not in self._similar(job)

    def _similar(self, job: SearchJob) -> dict[Tier, ScreenHistory]:
        """The histories of searches whose k and eligible rows are within a factor of two of this one's."""
        if len(self._histories) > 1024:
            self._histories = {}
        # Less one, these have the same length for a job and for its rounding.
        key = (job.k - 1).bit_length(), (job.eligible - 1).bit_length(), round_up(job.rejected).bit_length()
        large = self._basis is not None and job.threshold is None and job.batch > GIVE_UP_BATCH
        return self._histories.setdefault((*key, job.filter_kind, job.rounded_threshold, large), {})

    def _plan_for(self, job: SearchJob, tier: Tier) -> Plan:
        """A plan for one tier, with the number of candidates to expect from it."""
        if tier == Tier.EXACT:
            return Plan(tier, job.eligible, self._offload)
        history, initial = self._similar(job).get(tier), self._initial_candidates(job, tier)
        candidates = initial if history is None else history.candidates
        if _is_large(job):  # a screen adds little to scoring every row, and saves much if the pilot was unlucky
            candidates = min(candidates, max(initial, job.eligible // 4))
        plan = Plan(tier, min(job.eligible, candidates), self._offload, sketched=self._sketched)
        if self._basis is None or tier not in PCA_TIERS:
            return plan
        limit = max(int(job.eligible * GIVE_UP_SHARES[job.batch <= GIVE_UP_BATCH]), GIVE_UP_PER_HIT * job.depth)
        may_give_up = job.threshold is None and not self._offload and limit < job.eligible
        return plan._replace(planes=self._basis.planes[tier], limit=limit if may_give_up else 0)

    def _initial_candidates(self, job: SearchJob, tier: Tier) -> int:
        if self._basis is not None and tier in PCA_TIERS:
            return round_up(round(2 * job.k * math.exp(PCA_GROWTH * self._basis.tail_shares[tier])))
        initial = INITIAL_CANDIDATES[tier] * job.k
        if tier == Tier.INT4:
            return initial
        # Fewer rows, and a larger k, leave a smaller multiple in reach.
        return min(initial, 9 * job.k // 8 + 2 + min(job.eligible // 128, job.k // 4 + 5000))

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
        costs = [self._cost(job, plan) for plan in plans]
        cheapest, waste = min(costs), {}
        for tier, cost in zip(self.tiers, costs, strict=True):
            # A pilot is all that a retry costs, unless the screen passed its last pilot and then lost.
            history = self._similar(job).get(tier)
            piloted = _is_large(job) and (tier not in PCA_TIERS or history is None or history.batch <= PILOT_BATCH)
            waste[tier] = max(MIN_WASTE_NS, cost * 4 * PILOT_BATCH / job.batch if piloted else cost - cheapest)
        best = plans[costs.index(cheapest)]
        return Choice(best, cheapest, not self._untried(job, best), waste)

    def _cost(self, job: SearchJob, plan: Plan) -> float:
        """A plan's estimated time, with that of searching again for the queries that it gives up."""
        cost, history = self._backend.cost(self._spec, job, plan), self._similar(job).get(plan.tier)
        if history is not None and history.given_up:
            again = history.given_up * job.batch
            batch = power_of_two(math.ceil(again))  # few sizes, as each takes time to plan for
            cost += self.fallbacks[plan.tier]._choice(job._replace(batch=batch)).cost * min(
                1, again, 1.5 * again / batch
            )
        return cost * INT4_RISK if plan.tier == Tier.INT4 else cost


def _is_large(job: SearchJob) -> bool:
    return job.batch > 4 * PILOT_BATCH and job.batch * job.eligible >= PILOT_PAIRS
