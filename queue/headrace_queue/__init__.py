"""Both ends of the queue protocol, and all of Headrace's Redis code."""
