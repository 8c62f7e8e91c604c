"""Keeps the ports of a job on one node off the network."""

import logging
import os
import socket
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

_ADDRESS = "127.0.0.1"
_INTERFACE_VARIABLES = ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME")


def is_one_node() -> bool:
    return os.environ.get("WORLD_SIZE", "1") in ("1", os.environ.get("LOCAL_WORLD_SIZE"))


@contextmanager
def loopback_if_one_node() -> Iterator[None]:
    """Groups that are formed inside listen on loopback, and not at the host name's address."""
    with variables_restored(_INTERFACE_VARIABLES):
        if is_one_node():
            _choose_loopback()
        yield


@contextmanager
def variables_restored(names: Iterable[str]) -> Iterator[None]:
    before = {name: os.environ.get(name) for name in names}
    try:
        yield
    finally:
        for name, value in before.items():
            os.environ.pop(name, None)
            os.environ.update({} if value is None else {name: value})


def rendezvous_backend() -> Callable[[Any], Any]:
    """The entry point of `torchrun --rdzv-backend loopback`, which torch calls at import."""
    if {"loopback", "--rdzv-backend=loopback"} & set(sys.argv):
        # After a signal the ranks save, and torchrun would kill them within 30 seconds.
        os.environ.setdefault("TORCH_ELASTIC_SHUTDOWN_TIMEOUT", "900")
        # Without an endpoint, torchrun warns of --master-addr even if that was not given.
        torchrun = logging.getLogger("torch.distributed.run")
        torchrun.addFilter(lambda record: "master_addr is only" not in record.getMessage())
    return _rendezvous


def _rendezvous(parameters: Any) -> Any:
    """torch's own backends listen on every interface, whatever address they are given."""
    # torch loads the entry point while it imports these.
    from torch.distributed import TCPStore
    from torch.distributed.elastic.rendezvous.static_tcp_rendezvous import StaticTCPRendezvous

    if parameters.max_nodes != 1:
        raise ValueError("--rdzv-backend loopback is for one node; for several, use c10d")
    _choose_loopback()  # The ranks inherit it.
    listener = socket.create_server((_ADDRESS, 0), backlog=socket.SOMAXCONN)
    port = listener.getsockname()[1]

    class Loopback(StaticTCPRendezvous):
        # The store that the base class opens on this port shares this one's server.
        server = TCPStore(
            _ADDRESS, port, is_master=True, multi_tenant=True, master_listen_fd=listener.detach()
        )

        def get_backend(self) -> str:
            return "loopback"

    return Loopback(_ADDRESS, port, rank=0, world_size=1, run_id=parameters.run_id, timeout=600)


def _choose_loopback() -> None:
    for _, name in socket.if_nameindex():
        if name in ("lo", "lo0"):
            os.environ.update(dict.fromkeys(_INTERFACE_VARIABLES, name))
