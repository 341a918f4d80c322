"""A link between two network namespaces on which each packet is late.

It forwards between two TUN devices, so it needs no `netem` in the kernel.
"""

import collections
import contextlib
import fcntl
import os
import select
import struct
import threading
import time
from collections.abc import Iterator, Sequence

from project import BuildError, output

# From linux/if_tun.h.
_TUNSETIFF, _IFF_TUN, _IFF_NO_PI = 0x400454CA, 0x0001, 0x1000
_MTU = 65_000  # Few packets keep this out of the ranks' way.


def _device(namespace: str, name: str) -> int:
  try:
    descriptor = os.open("/dev/net/tun", os.O_RDWR)
  except OSError as error:
    raise BuildError(f"A DELAY needs /dev/net/tun: {error.strerror}.") from None
  request = struct.pack("16sH22x", b"jaxmpi%d", _IFF_TUN | _IFF_NO_PI)
  given = (
    fcntl.ioctl(descriptor, _TUNSETIFF, request)[:16].rstrip(b"\0").decode()
  )
  output("ip", "link", "set", given, "netns", namespace)
  output(
    "ip", "-n", namespace, "link", "set", given, "name", name, "mtu", str(_MTU)
  )
  return descriptor


def _forward(ends: Sequence[int], delay: float, stop: threading.Event) -> None:
  queue: collections.deque[tuple[float, int, bytes]] = collections.deque()
  while not stop.is_set():
    wait = max(queue[0][0] - time.monotonic(), 0) if queue else 0.1
    for end in select.select(ends, [], [], wait)[0]:
      other = ends[end == ends[0]]
      queue.append((time.monotonic() + delay, other, os.read(end, _MTU)))
    while queue and queue[0][0] <= time.monotonic():
      with contextlib.suppress(OSError):  # The link is down.
        os.write(*queue.popleft()[1:])


@contextlib.contextmanager
def between(
  namespaces: Sequence[str], name: str, delay: float
) -> Iterator[None]:
  ends, stop = [_device(each, name) for each in namespaces], threading.Event()
  thread = threading.Thread(target=_forward, args=(ends, delay, stop))
  thread.start()
  try:
    yield
  finally:
    stop.set()
    thread.join()
    for end in ends:
      os.close(end)
