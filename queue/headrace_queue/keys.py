"""The name of everything that the queue keeps in Redis. docs/queue.md describes each."""

MODELS = "hr1:models"
OFFERS = "hr1:offers"
PROBE = "hr1:probe"  # never exists: it is only set with XX, to learn whether Redis takes writes
WAKE = "wake"  # a member without a payload, which makes a waiting worker look around


def cards(model: str) -> str:
    return f"hr1:{{{model}}}:workers"


def adapter_orders(model: str) -> str:
    return f"hr1:{{{model}}}:adapters"


def wanted(model: str) -> str:
    return f"hr1:{{{model}}}:wanted"


def starting(model: str) -> str:
    return f"hr1:{{{model}}}:starting"


def retired(model: str) -> str:
    return f"hr1:{{{model}}}:retired"


def scope(base: str, adapter: str) -> str:
    """An adapter's `model` in the keys below, since another base or model may have its name."""
    return f"{base}:lora:{adapter}"


def tenants(model: str) -> str:
    return f"hr1:{{{model}}}:tenants"


def lane(model: str, tenant: str = "", idle: bool = False) -> str:
    """Where a tenant's new jobs wait."""
    return f"hr1:{{{model}}}:{'idle' if idle else 'q'}" + (f":key:{tenant}" if tenant else "")


def resumed(model: str, fingerprint: str, idle: bool = False) -> str:
    """A job that has delivered tokens waits where only workers with the same model look."""
    return f"{lane(model, idle=idle)}:@{fingerprint}"


def fingerprints(model: str) -> str:
    """Those that resumed jobs wait for, since the workers that had them may all have gone."""
    return f"hr1:{{{model}}}:fingerprints"


def reserved(model: str, worker: str) -> str:
    return f"{lane(model)}:{worker}"


def part(model: str, gateway: str, name: str) -> str:
    return f"hr1:{{{model}}}:part:{gateway}:{name}"


def payload(model: str, member: str) -> str:
    return f"hr1:{{{model}}}:job:{member}"


def member(gateway: str, job: str, attempt: int) -> str:
    return f"{gateway}:{job}:{attempt}"


def gateway_channel(gateway: str) -> str:
    return f"hr1:gw:{gateway}"


def worker_channel(worker: str) -> str:
    return f"hr1:wk:{worker}"
