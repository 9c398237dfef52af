"""Lists that grow for as long as a coordinator runs come in pages, oldest first."""

from dataclasses import dataclass
from typing import Annotated

from fastapi import Depends, Query, Request, Response

from wardround_server.api.access import MAX_INTEGER


@dataclass(frozen=True)
class _Page:
    request: Request
    response: Response
    after: Annotated[int, Query(ge=0, le=MAX_INTEGER, description="The last number of the page before")] = 0
    limit: Annotated[int, Query(ge=1, le=1000)] = 100

    def link_next(self, numbers: list[int]) -> None:
        """A full page names the next, so that it is not taken for the whole list."""
        if len(numbers) == self.limit:
            following = f"{self.request.url.path}?after={numbers[-1]}&limit={self.limit}"
            self.response.headers["Link"] = f'<{following}>; rel="next"'


Page = Annotated[_Page, Depends()]
