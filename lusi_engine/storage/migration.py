"""The interface of the `lusi_migrate` hook: a file's JSON, which can be edited before any object is built."""

from collections.abc import Iterator, MutableMapping
from typing import Any

import attrs


class ModelDocument:
    """One plugin's view of a file that is being loaded.

    Attributes
    ----------
    version : int
        The file's format version.
    json : dict
        The full content of model.json.
    """

    def __init__(self, json: dict[str, Any], plugin_index: int) -> None:
        self.json, self.version, self._plugin_index = json, json["version"], plugin_index

    def objects(self, tag: str) -> list[SavedObject]:
        """Return the plugin's objects that have `tag`.

        A component's tag is its `use`, and an untagged class's is its name.
        """
        classes = {
            index
            for index, entry in enumerate(self.json["classes"])
            if entry["plugin"] == self._plugin_index and _get_tag(entry) == tag
        }
        parts = enumerate(self.json["parts"])
        return [SavedObject(self, index) for index, part in parts if part.get("class") in classes]

    def rename_field(self, tag: str, old: str, new: str) -> None:
        """Rename the field `old` to `new` in each object that has `tag` and that field."""
        for saved in self.objects(tag):
            if old in saved:
                saved[new] = saved.pop(old)

    def new(self, tag: str, /, **fields: Any) -> SavedObject:
        """Create an object of the plugin's class `tag` with `fields`, to assign to another object."""
        saved = SavedObject(self, self._add_part({"type": "object", "fields": {}}))
        saved.retag(tag)
        saved.update(fields)
        return saved

    def tag_classes(self, tags: dict[str, str]) -> None:
        """Assign `tags`, which maps class names to tags, to classes that were saved without one."""
        for entry in self.json["classes"]:
            if entry["plugin"] == self._plugin_index and entry.get("name") in tags:
                entry["tag"] = tags[entry.pop("name")]

    def rename_classes(self, names: dict[str, str]) -> None:
        """Rename untagged classes. `names` maps each saved class name to the current one."""
        for entry in self.json["classes"]:
            if entry["plugin"] == self._plugin_index and entry.get("name") in names:
                entry["name"] = names[entry["name"]]

    def _add_part(self, part: dict[str, Any]) -> int:
        self.json["parts"].append(part)
        return len(self.json["parts"]) - 1

    def _decode_value(self, encoded: Any, seen: dict[int, Any]) -> Any:
        if not isinstance(encoded, list):
            return encoded
        if (index := encoded[0]) not in seen:
            match self.json["parts"][index]:
                case {"type": "object"}:
                    seen[index] = SavedObject(self, index)
                case {"type": "tuple" | "list" as kind, "items": items}:
                    values = [self._decode_value(item, seen) for item in items]
                    seen[index] = tuple(values) if kind == "tuple" else values
                case {"type": "dict", "keys": keys, "items": items} if list not in map(type, keys):
                    seen[index] = dict(
                        zip(keys, (self._decode_value(item, seen) for item in items), strict=True)
                    )
                case _:
                    seen[index] = SavedPart(self, index)
        return seen[index]

    def _encode_value(self, value: Any, seen: dict[int, int]) -> Any:
        if isinstance(value, SavedPart):
            return [value.index]
        if not isinstance(value, tuple | list | dict):
            return value
        if id(value) not in seen:
            keys, items = ({"keys": list(value)}, value.values()) if isinstance(value, dict) else ({}, value)
            part = {
                "type": type(value).__name__,
                **keys,
                "items": [self._encode_value(item, seen) for item in items],
            }
            seen[id(value)] = self._add_part(part)
        return [seen[id(value)]]


@attrs.frozen(eq=False)
class SavedPart:
    """An opaque value, such as an array, that a migration can move but not read."""

    document: ModelDocument
    index: int


class SavedObject(SavedPart, MutableMapping[str, Any]):
    """A saved object, as a mutable mapping of its fields.

    A field is a JSON scalar, a `SavedObject`, a `SavedPart`, or a tuple, list or dict of these. Reading a
    list or dict returns a copy: assign it back to the field to change the file.
    """

    @property
    def tag(self) -> str:
        return _get_tag(self.document.json["classes"][self._json["class"]])

    def retag(self, tag: str) -> None:
        """Change the object's class to the plugin's class with this `tag`."""
        classes = self.document.json["classes"]
        self._json["class"] = len(classes)
        classes.append({"plugin": self.document._plugin_index, "tag": tag})

    def __getitem__(self, name: str) -> Any:
        return self.document._decode_value(self._json["fields"][name], {})

    def __setitem__(self, name: str, value: Any) -> None:
        self._json["fields"][name] = self.document._encode_value(value, {})

    def __delitem__(self, name: str) -> None:
        del self._json["fields"][name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._json["fields"])

    def __len__(self) -> int:
        return len(self._json["fields"])

    @property
    def _json(self) -> dict[str, Any]:
        return self.document.json["parts"][self.index]


def _get_tag(entry: dict[str, Any]) -> str:
    return entry.get("tag") or entry.get("use") or entry["name"]
