"""The methods of a table whose rows are spread over owners."""

from collections.abc import Sequence

import numpy as np
import torch

from gpuemb.distributed.routing import Route, route
from gpuemb.distributed.worker import Worker
from gpuemb.table.table import Ids, Table


class SpreadTable(Table):
    """Methods that take ids reach their owners. The others describe the rows that this process holds."""

    worker: Worker

    def contains(self, ids: Ids) -> torch.Tensor:
        return self._pull(self._as_ids(ids), with_rows=False).bool()

    def read(self, ids: Ids) -> torch.Tensor:
        return self._pull(self._as_ids(ids), with_rows=True)

    def write(self, ids: Ids, rows: torch.Tensor | np.ndarray) -> None:
        ids, rows = self._as_ids(ids), torch.as_tensor(rows).detach()
        if rows.shape != (*ids.shape, self.dim):
            raise ValueError(f"rows must have shape {[*ids.shape, self.dim]}, got {list(rows.shape)}")
        for part, values in zip(self._slices(ids.view(-1)), self._slices(rows.reshape(-1, self.dim)), strict=True):
            self._change("Write", part, rows=values.to(ids.device, torch.float32))

    def erase(self, ids: Ids) -> None:
        for part in self._slices(self._as_ids(ids).view(-1)):
            self._change("Erase", part)

    def _slices(self, values: torch.Tensor) -> Sequence[torch.Tensor]:
        """What one call takes. Ranks must make equally many calls, so they take all."""
        return [values]

    def _change(self, method: str, ids: torch.Tensor, **columns: torch.Tensor) -> None:
        worker = self.worker
        worker.change(method, worker.table_messages(self.index, worker.header(), ids, **columns))

    def _pull(self, ids: torch.Tensor, *, with_rows: bool) -> torch.Tensor:
        """The rows, or else whether there are any."""
        if ids.dim() != 1:
            values = self._pull(ids.view(-1), with_rows=with_rows)
            return values.view(ids.shape + values.shape[1:])
        parts = [self._pull_slice(part, with_rows) for part in self._slices(ids)]
        return parts[0] if len(parts) == 1 else torch.cat(parts)

    def _pull_slice(self, ids: torch.Tensor, with_rows: bool) -> torch.Tensor:
        routes = route(ids, self.worker.owners)
        parts = self._ask_owners(ids, routes, with_rows)
        if len(parts) == 1:
            # Nobody else has the reply, so it needs no copy.
            return parts[0] if ids.is_cpu else parts[0].to(ids.device)
        values = torch.empty((len(ids), *parts[0].shape[1:]), dtype=parts[0].dtype, device=ids.device)
        for path, part in zip(routes, parts, strict=True):
            path.scatter(part, values)
        return values

    def _ask_owners(self, ids: torch.Tensor, routes: list[Route], with_rows: bool) -> list[torch.Tensor]:
        worker, header = self.worker, self.worker.header(wants=["rows" if with_rows else "found"])
        requests = [worker.table_message(self.index, header, path, {"ids": ids}) for path in routes]
        return [
            reply.matrices([path.length], [self.dim])[0]
            if with_rows
            else reply.tensor("found", torch.uint8, path.length)
            for path, reply in zip(routes, worker.start_pull(requests)(), strict=True)
        ]
