"""The gated delta net, whose cache is a state of fixed size."""
