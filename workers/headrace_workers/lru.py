"""A cache whose limit is the total size of its values."""

import threading
from collections import OrderedDict
from collections.abc import Callable
from typing import Generic, TypeVar

T = TypeVar("T")


class SizedLru(Generic[T]):
    """Any thread may use it. The latest value is kept, whatever its size."""

    def __init__(self, capacity: int, size_of: Callable[[T], int]) -> None:
        self._room, self._size_of = capacity, size_of
        self._values: OrderedDict[bytes, T] = OrderedDict()
        self._lock = threading.Lock()

    def get(self, key: bytes, make: Callable[[], T]) -> T:
        with self._lock:
            if key in self._values:
                self._values.move_to_end(key)
                return self._values[key]
        value = make()
        with self._lock:
            if key not in self._values:  # another thread may have made it meanwhile
                self._values[key] = value
                self._room -= self._size_of(value)
            while self._room < 0 and len(self._values) > 1:
                self._room += self._size_of(self._values.popitem(last=False)[1])
        return value
