"""The name of everything that the queue keeps in Redis. docs/queue.md describes each."""

MODELS = "hr1:models"


def cards(model: str) -> str:
    return f"hr1:{{{model}}}:workers"


def shared(model: str, idle: bool = False, fingerprint: str | None = None) -> str:
    """A job that has delivered tokens waits where only workers with the same weights look."""
    return f"hr1:{{{model}}}:{'idle' if idle else 'q'}" + (
        f":@{fingerprint}" if fingerprint else ""
    )


def reserved(model: str, worker: str) -> str:
    return f"{shared(model)}:{worker}"


def payload(model: str, member: str) -> str:
    return f"hr1:{{{model}}}:job:{member}"


def member(gateway: str, job: str, attempt: int) -> str:
    return f"{gateway}:{job}:{attempt}"


def gateway_channel(gateway: str) -> str:
    return f"hr1:gw:{gateway}"


def worker_channel(worker: str) -> str:
    return f"hr1:wk:{worker}"
