"""One collection of the stand-in cloud. A page costs about the same however many rows there are."""

from bisect import bisect_left, bisect_right, insort
from itertools import islice

from scale.common import Json

# With more candidates than this, walking all ids fills a page sooner than sorting the candidates does.
FEW = 2000


class Refusal(Exception):
    def __init__(self, status: int, kind: str, message: str) -> None:
        super().__init__(message)
        self.status, self.kind = status, kind


class Table:
    def __init__(self, noun: str, *indexed: str) -> None:
        self.noun = noun
        self.rows: dict[str, Json] = {}
        self._ids: list[str] = []
        self._indexes: dict[str, dict[str, set[str]]] = {field: {} for field in indexed}

    def get(self, key: str) -> Json:
        if key not in self.rows:
            raise Refusal(404, f"{self.noun}NotFound", f"{self.noun} {key} could not be found.")
        return self.rows[key]

    def add(self, row: Json) -> Json:
        self.rows[row["id"]] = row
        insort(self._ids, row["id"])
        for field, index in self._indexes.items():
            index.setdefault(row[field], set()).add(row["id"])
        return row

    def remove(self, key: str) -> Json:
        row = self.get(key)
        del self.rows[key], self._ids[bisect_left(self._ids, key)]
        for field, index in self._indexes.items():
            index[row[field]].remove(key)
        return row

    def count(self, field: str, value: str) -> int:
        return len(self._indexes[field].get(value, ()))

    def page(self, filters: dict[str, list[str]], marker: str, limit: int | None) -> list[Json]:
        """In the order of the ids. A row must have one of the values of each filter."""
        if marker:
            self.get(marker)
        ids = self._candidates(filters)
        wanted = [(field, set(values)) for field, values in filters.items()]
        rows = (self.rows[ids[at]] for at in range(bisect_right(ids, marker), len(ids)))
        return list(islice((row for row in rows if all(str(row.get(f)) in values for f, values in wanted)), limit))

    def _candidates(self, filters: dict[str, list[str]]) -> list[str]:
        if "id" in filters:
            return sorted({key for key in filters["id"] if key in self.rows})
        for field, index in self._indexes.items():
            found = [index.get(value, set()) for value in filters.get(field, ())]
            if found and sum(map(len, found)) <= FEW:
                return sorted({key for keys in found for key in keys})
        return self._ids
