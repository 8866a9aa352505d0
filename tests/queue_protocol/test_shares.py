from collections import Counter

from headrace_queue.shares import Shares


def serve(shares, lanes, count, tokens, weights=None):
    """Each lane always has another job."""
    served = []
    for _ in range(count):
        lane = shares.in_turn(lanes)[0]
        shares.served(lane, drained=False)
        account = shares.charge(lane, (weights or {}).get(lane, 1), prompt_tokens=1)
        account.output_tokens += tokens[lane] - 1
        shares.settle(in_use=())
        served.append(lane)
    return served


def test_lanes_get_tokens_in_proportion_to_their_weights():
    served = serve(Shares(), "abc", 1200, {"a": 10, "b": 100, "c": 10}, {"a": 10})
    assert abs(Counter(served)["a"] - 1081) <= 1
    assert abs(Counter(served)["b"] - 11) <= 1


def test_a_newcomer_goes_next_but_has_saved_up_nothing():
    shares, tokens = Shares(), {"a": 10, "b": 10}
    serve(shares, "a", 100, tokens)
    assert serve(shares, "ab", 6, tokens) == list("bababa")


def test_what_a_lane_used_is_forgotten_once_it_has_no_work():
    shares = Shares()
    shares.served("b", drained=True)
    account = shares.charge("b", 1, prompt_tokens=10_000)
    shares.settle(in_use={account})
    assert shares.in_turn("ba")[0] == "a"
    serve(shares, "a", 2, {"a": 10})
    assert shares.in_turn("ab")[0] == "b"
