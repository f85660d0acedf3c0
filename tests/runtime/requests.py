"""Requests for tests of the batcher alone."""

from coldrow.runtime.request import Request


def made_up_request(run, outcomes, *, can_merge=False, ids=1, deadline=None):
    """Its batch is given to `run`, and its reply is added to `outcomes`."""
    request = Request("lookup", None, 1, frozenset(), [], (), ids, 0, "key" if can_merge else None, 0, 0)
    request.run, request.reply, request.deadline = run, lambda _, outcome, __: outcomes.append(outcome), deadline
    return request
