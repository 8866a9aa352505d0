"""The pool, as /admin/health and `headrace status` give it."""

from typing import Any

from msgspec import to_builtins

from headrace_queue.pool import Pool


def describe_models(pool: Pool) -> list[dict[str, Any]]:
    return [
        {
            "name": name,
            "queued": model.queued,
            "queued_batch_lines": model.queued_idle,
            "demand": model.queued + model.queued_idle + sum(card.jobs for card in model.cards),
            "on_demand": bool(model.offers),
            "offered_by": sorted({offer.host for offer in model.offers}),
            "error": model.failure,
            "note": model.note,
            "adapters": sorted(model.adapters),
            "workers": [to_builtins(c) | {"cache_used": c.cache_used} for c in model.cards],
        }
        for name, model in sorted(pool.models.items())
    ]
