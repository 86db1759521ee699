"""Disjoint sets."""

from collections.abc import Hashable
from typing import Generic, TypeVar

Member = TypeVar("Member", bound=Hashable)


class Groups(Generic[Member]):
    def __init__(self) -> None:
        self._parents: dict[Member, Member] = {}

    def find(self, member: Member) -> Member:
        """The member that stands for the group."""
        parents = self._parents
        while (parent := parents.get(member, member)) is not member:
            parents[member] = parents.get(parent, parent)
            member = parents[member]
        return member

    def join(self, member: Member, other: Member) -> None:
        self._parents[self.find(member)] = self.find(other)
