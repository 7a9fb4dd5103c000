"""`anymoe serve`."""

import ipaddress


def is_loopback(host: str) -> bool:
    """By its spelling alone: what another name resolves to is up to that name's owner."""
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"
