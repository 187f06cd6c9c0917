"""The assets of a STAC item, as files that the format readers open."""

import functools
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import PurePath, PurePosixPath
from typing import NoReturn
from urllib.parse import urlsplit

from sarcfar._base.errors import SettingError
from sarcfar.scene._catalog import object_storage, transport
from sarcfar.scene._io.file_access import File, Url
from sarcfar.scene._io.http_ranges import RemoteFile, RequestError, Revision, fetch_range


@dataclass(frozen=True, repr=False)
class Asset(Url):
    """A file on a web server or in object storage. It is signed at each read, so it holds no token."""

    virtual_path: PurePosixPath
    """The path that the readers parse, which need not be the URL's."""
    token_url: str | None = None
    is_requester_pays: bool = False
    accepts_charges: bool = False

    @property
    def path(self) -> PurePosixPath:  # type: ignore[override]
        return self.virtual_path

    @functools.cached_property
    def _remote_file(self) -> RemoteFile:
        return RemoteFile(self._fetch_range)

    def _fetch_range(self, start: int, stop: int) -> tuple[bytes, Revision]:
        parts = urlsplit(self.address)
        if parts.scheme in object_storage.GDAL_PREFIXES:
            accepts_charges = self.accepts_charges or os.environ.get("AWS_REQUEST_PAYER") == "requester"
            if self.is_requester_pays and not accepts_charges:
                raise SettingError(
                    "is in a requester-pays bucket; to accept the charges to your AWS account, "
                    "pass --requester-pays or set AWS_REQUEST_PAYER=requester"
                )
            return object_storage.fetch_object_range(self.address, start, stop, accepts_charges)
        if not self.token_url:
            return fetch_range(self.address, start, stop)
        token = transport.get_token(self.token_url)
        try:
            return fetch_range(parts._replace(query=token).geturl(), start, stop)
        except RequestError as error:
            if "HTTP 403" not in str(error):
                raise
        token = transport.get_token(self.token_url, rejected_token=token)
        return fetch_range(parts._replace(query=token).geturl(), start, stop)


@dataclass(frozen=True)
class AssetDirectory(File):
    """A virtual directory of assets. With an `error`, it stands for an invalid item and raises when read."""

    path: PurePosixPath
    children: tuple[File, ...] = ()
    error: str | None = None

    def replace_path(self, path: PurePath) -> File:
        return AssetDirectory(PurePosixPath(path))

    def is_file(self) -> bool:
        return False

    def is_dir(self) -> bool:
        return True

    def list_children(self) -> list[File]:
        if self.error:
            raise ValueError(self.error)
        return list(self.children)

    def open_raster(self, drivers: Sequence[str], **settings: str | int) -> NoReturn:
        raise ValueError("is a directory")
