"""Who may reach a service, and what they may do there."""

from __future__ import annotations

import hmac
import ipaddress
import os
import re
import ssl
from dataclasses import dataclass, field
from enum import IntEnum
from pathlib import Path

from grpc import StatusCode

from gpuemb.rpc.errors import RpcError


class Role(IntEnum):
    """Each role includes those before it."""

    ANYONE = 0  # health probes
    READ = 1  # predictions, rows and metrics
    WRITE = 2  # anything that changes a model


def is_loopback(host: str) -> bool:
    """Other names are not resolved, since what they point to can change."""
    try:
        return ipaddress.ip_address(host.strip("[]")).is_loopback
    except ValueError:
        return host.lower() == "localhost"


def read_token(token: str | None, file: Path | str | None) -> str | None:
    if token and file:
        raise ValueError(f"give a token or the token file {file}, not both")
    if file:
        token = Path(file).read_text().strip()
    if token is not None and not re.fullmatch(r"[!-~]{1,1024}", token):
        raise ValueError(f"{file or 'a token'} must hold 1 to 1,024 ASCII characters, without spaces")
    return token


@dataclass(frozen=True)
class Listener:
    """Where a service listens. With no token everyone may do everything; with either, every call needs one."""

    host: str = "127.0.0.1"
    certificate: Path | None = None
    key: Path | None = None
    token: str | None = field(default=None, repr=False)
    write_token: str | None = field(default=None, repr=False)
    insecure: bool = False

    def __post_init__(self) -> None:
        if (self.certificate is None) != (self.key is None):
            raise ValueError("--tls-cert and --tls-key go together")
        if self.token and self.token == self.write_token:
            raise ValueError("the write token must differ from the token, or every reader could write rows")
        protected = self.certificate and (self.token or self.write_token)
        if not (protected or self.insecure or is_loopback(self.host)):
            raise ValueError(
                f"{self.host!r} is not a loopback address, so it needs TLS (--tls-cert, --tls-key) and a token "
                "(GPUEMB_TOKEN or GPUEMB_WRITE_TOKEN), or --insecure"
            )
        self.ssl_context()  # gRPC would report a bad certificate only as a failure to bind

    def address(self, port: int) -> str:
        host = self.host.strip("[]")
        return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"

    def ssl_context(self) -> ssl.SSLContext | None:
        if self.certificate is None:
            return None
        context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
        try:
            context.load_cert_chain(self.certificate, self.key, password="")
        except OSError as error:
            raise ValueError(f"{self.certificate} and {self.key} are no PEM certificate and its key: {error}") from None
        return context

    def authorize(self, header: str | None, needed: Role) -> None:
        """Checks the value of an `authorization` header."""
        if needed == Role.ANYONE or not (self.token or self.write_token):
            return
        scheme, _, text = (header or "").partition(" ")
        if scheme.lower() != "bearer":
            raise RpcError(StatusCode.UNAUTHENTICATED, "this service needs the header 'authorization: Bearer TOKEN'")
        given = text.strip().encode(errors="surrogateescape")
        known = {Role.READ: self.token, Role.WRITE: self.write_token}
        roles = [role for role, token in known.items() if token and hmac.compare_digest(given, token.encode())]
        if not roles:
            raise RpcError(StatusCode.UNAUTHENTICATED, "the token is wrong")
        if max(roles) < needed:
            raise RpcError(StatusCode.PERMISSION_DENIED, "this token may only read; writing needs the write token")


@dataclass(frozen=True)
class Credentials:
    """A client's side. It uses TLS if given a `ca`, and off loopback unless `insecure` (with the system's roots)."""

    token: str | None = field(default=None, repr=False)
    ca: Path | str | None = None
    insecure: bool = False

    @classmethod
    def from_environment(cls) -> Credentials:
        """What the command line would take from the same variables."""

        def get(name: str) -> str | None:
            return os.environ.get(f"GPUEMB_{name}") or None

        token = read_token(get("WRITE_TOKEN"), get("WRITE_TOKEN_FILE")) or read_token(get("TOKEN"), get("TOKEN_FILE"))
        ca, insecure = get("TLS_CA"), (get("INSECURE") or "").lower() in ("1", "true", "t", "yes", "y", "on")
        return cls(token, Path(ca) if ca else None, insecure)

    def uses_tls(self, host: str) -> bool:
        return self.ca is not None or not (self.insecure or is_loopback(host))
