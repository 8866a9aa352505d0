from headrace_queue.bulk import WINDOW_BYTES, BulkQueue
from headrace_queue.messages import Tokens

HALF_A_WINDOW = Tokens(text="x" * (WINDOW_BYTES // 2))


def owners(queue, now_s):
    leaving, owing_receipts = queue.take(now_s)
    return "".join(owner for owner, _ in leaving), owing_receipts


def test_a_gateway_gets_one_window_for_each_receipt_and_owners_take_turns():
    queue = BulkQueue()
    for owner, gateway, count in (("a", "slow", 5), ("b", "slow", 1), ("c", "other", 1)):
        queue.add(owner, gateway, [HALF_A_WINDOW] * count)
    assert owners(queue, 0) == ("aac", {"slow"})
    assert owners(queue, 0.1) == ("", set())
    queue.receipt("slow")
    assert owners(queue, 0.1) == ("ba", {"slow"})
    assert owners(queue, 1) == ("aa", {"slow"})  # that receipt was lost
