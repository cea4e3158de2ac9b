"""What `JWTVerifier` does, with PyJWT: keeps an issuer's keys, and checks a token against them."""

import asyncio
import contextlib
import hashlib
import marshal
import math
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import jwt

from mcpwire._log import logger
from mcpwire._protocol import framing
from mcpwire._protocol.codes import quoted, unavailable
from mcpwire._protocol.framing import Object

# No symmetric algorithm is here, since a published secret would let anyone sign.
_ALGORITHMS = {
    "RSA": ("RS256", "RS384", "RS512", "PS256", "PS384", "PS512"),
    "EC": ("ES256", "ES384", "ES512", "ES521", "ES256K"),
    "OKP": ("EdDSA",),
}
_CLIENT_CLAIMS = ("client_id", "azp", "cid", "appid")
# How far an issuer's clock may be ahead of ours, in seconds.
_LEEWAY = 60
_WARNING_INTERVAL = 60
_MAX_REDIRECTS = 5
_MOST_REMEMBERED = 4096
# PyJWT does not say what it found in these claims, and its leeway would also apply to `exp`.
_OPTIONS: Any = {f"verify_{name}": False for name in ("iss", "aud", "iat", "nbf", "exp")}


class Refused(Exception):
    """`reason` is one of a few fixed texts. `detail` has the values, and never the token."""

    def __init__(self, reason: str, detail: str) -> None:
        self.reason, self.detail = reason, detail


class Warnings:
    """Anyone can send a bad token. Each reason has its own clock, so junk hides no other."""

    def __init__(self) -> None:
        self._last: dict[str, float] = {}

    def log(self, refused: Refused) -> None:
        now, log = time.monotonic(), logger.debug
        if now - self._last.get(refused.reason, -math.inf) >= _WARNING_INTERVAL:
            self._last[refused.reason], log = now, logger.warning
        log("Refused a token: %s. %s", refused.reason, refused.detail)


class _UnknownKey(Exception):
    pass


class Keys:
    def __init__(self, url: str, cache_seconds: float, refetch_seconds: float) -> None:
        self._url = url
        self._cache_seconds = cache_seconds
        self._refetch_seconds = refetch_seconds
        # A key is here once for each algorithm that it may sign with.
        self._keys: list[jwt.PyJWK] | None = None
        # By its digest, the header and claims of each token that these keys have signed. They
        # are kept as bytes, since a handler may change the claims that it is given.
        self._signed: dict[bytes, bytes] = {}
        self._tried_at = -math.inf
        self._fetch: asyncio.Task[None] | None = None

    async def open(self, token: str) -> tuple[Object, Object]:
        """The header and claims of a token that one of the keys signed.

        Only the signature's verdict is remembered, and only until the keys are due again.
        """
        digest = hashlib.sha256(token.encode(errors="surrogatepass")).digest()
        if self._are_fresh() and (known := self._signed.get(digest)) is not None:
            header, claims = marshal.loads(known)
            return header, claims
        # Taken first, so that a verdict of keys which are replaced meanwhile goes with them.
        signed = self._signed
        header, claims = await self._verify(token)
        if len(signed) >= _MOST_REMEMBERED:
            signed.clear()
        signed[digest] = marshal.dumps((header, claims))
        return header, claims

    def _are_fresh(self) -> bool:
        return time.monotonic() - self._tried_at < self._cache_seconds

    async def _verify(self, token: str) -> tuple[Object, Object]:
        if self._are_fresh():
            # PyJWT would decode the other parts too, which is slow, and `_claims` does that.
            header = _header_of(token.partition(".")[0] + "..")
            with contextlib.suppress(_UnknownKey):
                return header, self._claims(token, header)
        # From the whole token, since one that is broken is not worth a fetch.
        header = _header_of(token)
        await asyncio.shield(self._refresh())
        if self._keys is None:
            raise unavailable("The keys that sign access tokens could not be fetched")
        with contextlib.suppress(_UnknownKey):
            return header, self._claims(token, header)
        found = {"iss": _stated_issuer(token), "kid": header.get("kid"), "alg": header.get("alg")}
        raise Refused("no known key signed it", f"It has {quoted(found)}; keys are at {self._url}")

    def _claims(self, token: str, header: Object) -> Object:
        key_id, algorithm = header.get("kid"), header.get("alg")
        for key in self._keys or ():
            if key_id not in (None, key.key_id) or algorithm != key.algorithm_name:
                continue
            try:
                return jwt.decode(token, key, algorithms=[key.algorithm_name], options=_OPTIONS)
            except jwt.InvalidSignatureError:
                continue
            except jwt.PyJWTError as error:
                raise Refused("it is malformed", f"PyJWT raised {type(error).__name__}") from None
        raise _UnknownKey

    def _refresh(self) -> "asyncio.Task[None]":
        fetch = self._fetch
        if fetch is None or fetch.done() or fetch.get_loop() is not asyncio.get_running_loop():
            fetch = self._fetch = asyncio.create_task(self._fetch_keys())
        return fetch

    async def _fetch_keys(self) -> None:
        # Waiting, not refusing, lets a fresh key in while made-up ids cannot flood the issuer.
        await asyncio.sleep(max(0, self._tried_at + self._refetch_seconds - time.monotonic()))
        try:
            published = framing.decode(await _download(self._url))["keys"]
            if not isinstance(published, list):
                raise ValueError("The keys are not a list")
            self._keys = [key for each in published for key in _signing_keys(each)]
            self._signed = {}
        except Exception as error:
            logger.warning("Could not fetch the keys at %s: %r", self._url, error)
        self._tried_at = time.monotonic()


async def _download(url: str) -> bytes:
    import httpx2

    async with httpx2.AsyncClient(timeout=5) as http:
        request = http.build_request("GET", url)
        for _ in range(_MAX_REDIRECTS + 1):
            response = await http.send(request)
            if (following := response.next_request) is None:
                return response.raise_for_status().content
            # Whoever can change the keys on their way here can sign any token.
            if request.url.scheme == "https" and following.url.scheme != "https":
                raise ValueError(f"Refused a redirect from https to {quoted(str(following.url))}")
            request = following
    raise ValueError(f"More than {_MAX_REDIRECTS} redirects")


def _signing_keys(published: Any) -> Iterator[jwt.PyJWK]:
    if not isinstance(published, dict) or published.get("use") == "enc":
        return
    kind = str(published.get("kty"))
    family = _ALGORITHMS.get(kind, ())
    algorithms: Sequence[str | None]
    if named := published.get("alg"):
        algorithms = [named] if named in family else []
    else:
        # A curve goes with one algorithm, which PyJWT picks.
        algorithms = [None] if kind == "EC" else family
    for algorithm in algorithms:
        try:
            yield jwt.PyJWK(published, algorithm)
        except jwt.exceptions.MissingCryptographyError:
            raise
        except (jwt.PyJWTError, ValueError, TypeError):
            # One key that cannot be read must not take the others with it.
            return


def _header_of(token: str) -> Object:
    try:
        return jwt.get_unverified_header(token)
    except jwt.PyJWTError:
        advice = "An issuer may give an opaque token to a client that names no audience"
        raise Refused("it is not a signed JWT", advice) from None


def _stated_issuer(token: str) -> object:
    try:
        return jwt.decode(token, options={"verify_signature": False}).get("iss")
    except jwt.PyJWTError:
        return None


def _client_of(claims: Object) -> str:
    return str(next(filter(None, map(claims.get, _CLIENT_CLAIMS)), ""))


def scopes_in(claim: object) -> list[str]:
    if isinstance(claim, str):
        return claim.split()
    return [each for each in claim if isinstance(each, str)] if isinstance(claim, list) else []


@dataclass(frozen=True)
class Checks:
    """Whether a token with a good signature is an access token for this server."""

    issuers: Sequence[str]
    audiences: Sequence[str]
    clients: Sequence[str] | None
    token_type: str | None

    def require(self, header: Object, claims: Object) -> None:
        if (issuer := claims.get("iss")) not in self.issuers:
            raise _mismatch("issuer", issuer, self.issuers)
        if self.token_type:
            # Where RFC 9068, Cognito and Keycloak each say what a token is for.
            types = [header.get("typ"), claims.get("token_use"), claims.get("typ")]
            if _media_type(self.token_type) not in map(_media_type, filter(None, types)):
                raise _mismatch("type", [*filter(None, types)], [self.token_type])
        audience = claims.get("aud")
        named = audience if isinstance(audience, list) else [audience]
        bound_by_client = audience is None and self.clients is not None
        if not (bound_by_client or any(each in self.audiences for each in named)):
            raise _mismatch("audience", audience, self.audiences)
        if self.clients is not None and (client := _client_of(claims)) not in self.clients:
            raise _mismatch("client", client, self.clients)
        if (early := time_in(claims, "nbf", 0) - time.time()) > _LEEWAY:
            raise Refused("it is not valid yet", f"Its nbf is {early:.0f} s ahead of this clock")


def time_in(claims: Object, name: str, default: float | None = None) -> float:
    value: Any = claims.get(name, default)
    try:
        if math.isfinite(seconds := float(value)):
            return seconds
    except (TypeError, ValueError, OverflowError):
        pass
    raise Refused("it is malformed", f"Its {name} is {quoted(value)}")


def _media_type(name: object) -> str:
    return str(name).lower().removeprefix("application/")


def _mismatch(what: str, found: object, accepted: Sequence[str]) -> Refused:
    expected = " or ".join(map(repr, accepted))
    return Refused(f"wrong {what}", f"It has {quoted(found)}, and this server takes {expected}")
