"""Downloads a client's images, and lets no client reach through the server into its private network."""

import asyncio
import re
import socket
from collections.abc import Collection, Sequence
from ipaddress import IPv4Address, IPv6Address, ip_address, ip_network
from typing import Any
from urllib.parse import quote, urljoin, urlsplit

import aiohttp
from yarl import URL

from rayllm.engine.inputs.images import MAX_IMAGE_BYTES, too_large
from rayllm.errors import RequestError
from rayllm.validation import require

TIMEOUT_S = 15  # for all the images of a request
MAX_TOTAL_BYTES = 64 << 20
MAX_REDIRECTS = 3
MAX_URL_CHARACTERS = 8192
REDIRECTS = (301, 302, 303, 307, 308)
NEEDS_ESCAPE = re.compile(r"[^\w.~!$&'()*+,;=:@/?%-]|%(?![0-9A-Fa-f]{2})", re.ASCII)
GLOBAL_UNICAST, NAT64 = ip_network("2000::/3"), ip_network("64:ff9b::/96")
# Python calls these global: the IETF's own block, in some versions, and Azure's platform address.
NOT_PUBLIC = ip_network("192.0.0.0/24"), ip_network("168.63.129.16/32")


def parse_url(text: str) -> URL:
    """Keeps the escapes of the path and the query. yarl would undo some, and so spoil a signature."""
    url, parts = URL(text), urlsplit(text)
    require(url.scheme in ("http", "https") and url.host, "image", "must be at an http(s) URL")
    path, query = (NEEDS_ESCAPE.sub(lambda found: quote(found[0]), part) for part in (parts.path, parts.query))
    return URL.build(scheme=url.scheme, authority=url.raw_authority, path=path, query_string=query, encoded=True)


def is_public(text: str) -> bool:
    """An IPv6 address that wraps an IPv4 one is judged by that."""
    address = ip_address(text)
    if isinstance(address, IPv6Address):
        translated = IPv4Address(address.packed[-4:]) if address in NAT64 else None
        if wrapped := address.ipv4_mapped or address.sixtofour or translated:
            return is_public(str(wrapped))
        return address in GLOBAL_UNICAST and address.is_global
    return address.is_global and not address.is_multicast and not any(address in block for block in NOT_PUBLIC)


def public_socket(address_info: Any) -> socket.socket:
    """This sees the very address that is about to be used, so a name cannot resolve to another after the check."""
    family, kind, protocol, _, (host, *_) = address_info
    if not is_public(host):
        raise PermissionError("not a public address")
    return socket.socket(family, kind, protocol)


class Downloader:
    """For the images of one request."""

    def __init__(self, allowed_hosts: Collection[str]) -> None:
        self.allowed_hosts = {host.lower().rstrip(".") for host in allowed_hosts}
        self.received = 0

    async def fetch_all(self, urls: Sequence[str]) -> list[bytes]:
        tasks = [asyncio.create_task(self.fetch(url)) for url in urls]
        try:
            return await asyncio.wait_for(asyncio.gather(*tasks), TIMEOUT_S)
        except TimeoutError:
            raise RequestError(f"The images were not downloaded within {TIMEOUT_S} s.", "image") from None
        finally:
            for task in tasks:
                task.cancel()

    async def fetch(self, text: str) -> bytes:
        require(len(text) <= MAX_URL_CHARACTERS, "image", f"must have a URL of at most {MAX_URL_CHARACTERS} characters")
        try:
            url = parse_url(text)
            for _ in range(MAX_REDIRECTS + 1):
                if isinstance(found := await self.get(url), bytes):
                    return found
                url = parse_url(urljoin(str(url), found))
            reason = f"it redirects more than {MAX_REDIRECTS} times"
        except RequestError:
            raise
        except aiohttp.ClientSSLError:  # only an address that is allowed gets so far
            reason = "TLS failed, or the server does not trust its host's certificate"
        except aiohttp.ClientConnectorError:  # one message, lest it tell which private names exist
            reason = "its host cannot be reached, or is neither public nor in allowed_media_domains"
        except aiohttp.ClientResponseError as error:
            reason = f"the answer was HTTP {error.status}"
        except (aiohttp.ClientError, OSError, ValueError) as error:
            reason = f"the URL or its answer is not valid ({type(error).__name__})"
        raise RequestError(f"The image at {text!r:.200} cannot be downloaded: {reason}.", "image")

    async def get(self, url: URL) -> bytes | str:
        """Gives the body, or where it has moved to."""
        is_allowed = (url.host or "").rstrip(".") in self.allowed_hosts
        connector = aiohttp.TCPConnector(socket_factory=None if is_allowed else public_socket)
        headers = {"Accept-Encoding": "identity", "User-Agent": "rayllm"}
        async with (
            aiohttp.ClientSession(connector=connector, headers=headers, auto_decompress=False) as session,
            session.get(url, allow_redirects=False, raise_for_status=True) as response,
        ):
            if response.status in REDIRECTS:
                return response.headers.get("Location", "")
            body = bytearray()
            async for chunk in response.content.iter_any():
                body += chunk
                self.received += len(chunk)
                if max(len(body), response.content_length or 0) > MAX_IMAGE_BYTES:
                    raise too_large()
                require(self.received <= MAX_TOTAL_BYTES, "image", f"URLs may give {MAX_TOTAL_BYTES >> 20} MiB in all")
            return bytes(body)
