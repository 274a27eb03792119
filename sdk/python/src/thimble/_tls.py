"""Tells an untrusted certificate from an unreachable gateway. gRPC reports both as UNAVAILABLE."""

import socket
import ssl
from urllib.parse import urlsplit

_HANDSHAKE_SECONDS = 2


def is_certificate_untrusted(address: str, server_name: str | None, ca: bytes | None) -> bool:
    """Makes a TLS handshake of its own to find out. False also if it cannot connect, as behind an HTTP proxy."""
    # Not the default context, which is stricter than gRPC in newer Pythons.
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN
    context.set_alpn_protocols(["h2"])
    try:
        if ca is None:
            context.load_default_certs()
        else:
            context.load_verify_locations(cadata=ca.decode("ascii", "ignore"))
        # gRPC also takes dns:///HOST:PORT.
        host_and_port = address.rpartition("/")[2]
        target = urlsplit(f"//{host_and_port}")
        if not target.hostname:
            return False
        with socket.create_connection((target.hostname, target.port or 443), _HANDSHAKE_SECONDS) as plain:
            context.wrap_socket(plain, server_hostname=server_name or target.hostname).close()
    except (OSError, ValueError) as error:
        return isinstance(error, ssl.SSLCertVerificationError)
    return False
