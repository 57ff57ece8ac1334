"""The ledger's calls about jobs. Each is safe to make again."""

import heapq
from collections.abc import Iterator, Mapping, Sequence

from .ledger import BATCH, Ledger
from .records import Json, present


def record(ledger: Ledger, job: Json, *, is_open: bool) -> Json:
    """A block that was closed stays closed, in whichever order the calls arrive."""
    partition = ledger.partitions.of(job["tag"])
    return ledger.partitions.run(partition, "job", present(job=job, open=is_open))


def newest(ledger: Ledger, index: str) -> Iterator[str]:
    """The tags of the jobs in an index, newest first."""

    def entries(partition: int) -> Iterator[tuple[float, str]]:
        args = present(index=index, batch=BATCH)
        while True:
            page = ledger.partitions.run(partition, "list_jobs", args).get("page", ())
            yield from zip(map(float, page[1::2]), page[::2], strict=True)
            if len(page) < 2 * BATCH:
                return
            args["before"] = page[-1]

    return (tag for _, tag in heapq.merge(*map(entries, ledger.partitions.all), reverse=True))


def drop_unused(ledger: Ledger, partition: int, leftovers: Sequence[str]) -> None:
    """Delete those of a partition's leftovers whose workflows have no row left anywhere."""
    partitions = ledger.partitions
    if over := partitions.run(partition, "leftovers", {"names": leftovers}).get("over"):
        others = [at for at in partitions.all if at != partition]
        partitions.each(lambda at: partitions.run(at, "tidy_jobs", {"over": over}), others)
        partitions.run(partition, "tidy_jobs", {"over": over})  # Last, as only it leads to them.


def tidy(ledger: Ledger, forget: Sequence[str], keep: Mapping[str, int]) -> None:
    """`keep` says when to look at each of those jobs again."""
    partitions = ledger.partitions

    def forget_counts(partition: int) -> None:
        if others := [tag for tag in forget if partitions.of(tag) != partition]:
            partitions.run(partition, "tidy_jobs", {"forget": others})

    partitions.each(forget_counts)  # First, since only a record leads a reaper to them.
    for partition, tags in partitions.split([*forget, *keep]).items():
        kept = {tag: keep[tag] for tag in tags if tag in keep}
        gone = [tag for tag in tags if tag not in keep]
        partitions.run(partition, "tidy_jobs", {"forget": gone, "keep": kept})
