"""Parse and write a kernel store's bytes: named items back to back, with no header, count or padding."""

import struct
from collections.abc import Mapping

from opdock.plugin import ArgumentError, PackageError

ITEM_MAGIC = 0x5D776EFD
MAX_ITEMS = 100_000
_ITEM = struct.Struct("<III")  # the magic, and the lengths of the name and of the content


class KernelStore(dict[str, bytes]):
    """A dict of binaries by name. `bytes(store)` lays it out as a file, sorted by name.

    Args:
        items: The content of each item, by its name. By default the store is empty.
    """

    def __init__(self, items: Mapping[str, bytes] | None = None) -> None:
        super().__init__(items or {})

    @classmethod
    def parse(cls, data: bytes, origin: str = "the kernel store") -> "KernelStore":
        """Split the bytes of a kernel store into its items.

        Args:
            data: The whole content of the file.
            origin: What to call the data in errors.

        Returns:
            The store. If several items have one name, it keeps the first.

        Raises:
            PackageError: If the data is empty, truncated or no kernel store, or has more than 100,000 items.
        """

        def damaged(problem: str) -> PackageError:
            return PackageError(f"{origin} {problem}; copy it again, or build it again with `opdock build`")

        if not data:
            raise damaged("is empty")
        store, at = cls(), 0
        for _ in range(MAX_ITEMS):
            if len(data) - at < _ITEM.size:
                raise damaged(f"is truncated: it ends {len(data) - at} bytes into the item at byte {at}")
            magic, name_length, length = _ITEM.unpack_from(data, at)
            if magic != ITEM_MAGIC:
                raise damaged(
                    f"has the magic {magic:#010x} at byte {at}, where a kernel store has {ITEM_MAGIC:#010x}"
                )
            start = at + _ITEM.size + name_length
            if start + length > len(data):
                raise damaged(f"is truncated: the item at byte {at} lacks {start + length - len(data)} bytes")
            name = data[at + _ITEM.size : start].decode(errors="surrogateescape")
            at = start + length
            store.setdefault(name, data[start:at])
            if at == len(data):
                return store
        raise damaged(f"has more than {MAX_ITEMS:,} items, which is the most")

    def __bytes__(self) -> bytes:
        pieces: list[bytes] = []
        for name, content in self.items():
            if not isinstance(name, str) or not isinstance(content, bytes) or len(content) >= 2**32:
                raise ArgumentError(
                    f"the kernel store has the item {name!r}; give each a name and under 4 GiB of bytes"
                )
        for name in sorted(self):
            encoded = name.encode(errors="surrogateescape")
            pieces += _ITEM.pack(ITEM_MAGIC, len(encoded), len(self[name])), encoded, self[name]
        return b"".join(pieces)
