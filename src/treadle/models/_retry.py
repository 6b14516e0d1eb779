"""When to try a failed request again."""

import random

from treadle.core._exchange import Fault

MAX_WAIT_S = 60
_FIRST_DELAY_S = 0.5
_LONGEST_DELAY_S = 8.0
_JITTER = 0.25


def retry_delay_s(fault: Fault, failures_so_far: int) -> float | None:
    """How long to wait, or None where waiting can't help or the vendor asks for over `MAX_WAIT_S`.

    `failures_so_far` counts this one. Jitter only ever adds, so a vendor's own wait is honoured.
    """
    asked = fault.retry_after_s or 0.0
    if fault.kind in ("fatal", "overflow") or asked > MAX_WAIT_S:
        return None
    backoff = min(_FIRST_DELAY_S * 2.0 ** min(max(failures_so_far - 1, 0), 10), _LONGEST_DELAY_S)
    return max(asked, backoff) + backoff * _JITTER * random.random()
