"""Small changes to bytes, JSON and protobuf messages, aimed at the edges of their types."""

import copy
import functools
import math

from google.protobuf.descriptor import FieldDescriptor

EDGES = [0, 1, -1, -2, 2, 3, 7, 8, 64, 255, 4096, 65536, *(2**n + d for n in (31, 32, 47, 48, 62, 63) for d in (-1, 0))]
EDGES += [-(2**31), -(2**63), 2**64 - 1, 2**64]
FLOATS = [0.0, -0.0, 0.5, -1.0, 65520.0, 1e38, 1e300, 1e-320, math.inf, -math.inf, math.nan]
TEXTS = ["", " ", ".", "..", "/", "\0", "a\n", "%s{0}", "é", "٣", "🙂", "-1", "0", "1", "2", "9" * 30, "x" * 5000]


def times(pick):
    """Mostly one change, which gets furthest."""
    return range(pick.choice([1, 1, 1, 2, 2, 4]))


def integer(pick, old, edges=EDGES):
    return pick.choice(
        [pick.choice(edges), pick.choice(edges), old + 1, old - 1, 2 * old, old // 2, pick.randrange(13)]
    )


def text(pick, old, words):
    return pick.choice([*pick.choices(words, k=4), pick.choice(TEXTS), old + pick.choice(TEXTS), old[:-1], old.upper()])


def in_place(pick, data, start=0, end=None):
    """Changes a number of 1 to 8 bytes in a bytearray."""
    width, end = pick.choice([1, 2, 4, 4, 8, 8]), len(data) if end is None else end
    if end - start >= width:
        at = start + width * pick.randrange((end - start) // width)
        old = int.from_bytes(data[at : at + width], "little")
        new = pick.choice([integer(pick, old), old ^ 1 << pick.randrange(8 * width), pick.getrandbits(64), 0x7FC07C00])
        data[at : at + width] = (new % 256**width).to_bytes(width, "little")


def raw(pick, data, pieces=(b"\0", b"\xff" * 9)):
    data = bytearray(data)
    start = pick.randrange(len(data) + 1)
    end = start + pick.choice([1, 2, 4, 8, 24, 4096])
    match pick.randrange(9):
        case 0:
            del data[start:]
        case 1:
            del data[start:end]
        case 2:
            data[start:start] = data[start:end]
        case 3:
            data[start:start] = pick.choice(pieces)
        case 4:
            data[start:end] = bytes(len(data[start:end]))
        case _:
            in_place(pick, data)
    return bytes(data)


def overwrite(path, data):
    with path.open("r+b") as file:  # Emptying it first would make ext4 flush it.
        file.write(data)
        file.truncate()


def listed(pick, items):
    """Drops, doubles or swaps items of a list that has some."""
    first, second = pick.randrange(len(items)), pick.randrange(len(items))
    match pick.randrange(6):
        case 0:
            items.clear()
        case 1 | 2:
            del items[first]
        case 3:
            items.insert(first, copy.deepcopy(items[second]))
        case _:
            items[first], items[second] = items[second], items[first]


def places_in(node):
    """Each container and key in a JSON value."""
    found, nodes = [], [node]
    for parent in nodes:
        for key in parent if type(parent) is dict else range(len(parent)):
            found.append((parent, key))
            if type(parent[key]) in (dict, list):
                nodes.append(parent[key])
    return found


def document(pick, content, words, edges=EDGES):
    """Most changes keep a value's type, or take the value of the same key elsewhere."""
    if not (places := places_in(content)):
        return
    parent, key = pick.choice(places)
    old, way = parent[key], pick.random()
    if way < 0.05:
        del parent[key]
    elif way < 0.12:
        parent[key] = copy.deepcopy(pick.choice([None, True, [], {}, [[old]], "\ud800", pick.choice(FLOATS), 1]))
    elif way < 0.45 or old is None or type(old) is dict:
        other, its_key = pick.choice([place for place in places if place[1] == key])
        parent[key] = copy.deepcopy(other[its_key])
    elif type(old) is list:
        listed(pick, old) if old else old.append(pick.choice([1, *words[:3]]))
    elif type(old) is int:
        parent[key] = integer(pick, old, edges)
    elif type(old) is str:
        parent[key] = text(pick, old, words)
    else:
        parent[key] = not old if type(old) is bool else pick.choice(FLOATS)


def message(pick, root, words):
    """Changes one field, at any depth, whether it is set or not."""
    part = root
    while True:
        nested = [field for field, _ in part.ListFields() if field.message_type]
        field = pick.choice(nested if nested and pick.random() < 0.75 else _fields_of(part.DESCRIPTOR))
        value = getattr(part, field.name)
        if not field.message_type:
            return _scalar_field(pick, part, field, words)
        if pick.random() < 0.04:
            return part.ClearField(field.name)
        if field.message_type.GetOptions().map_entry:
            part = value[pick.choice(sorted(value)) if value and pick.random() < 0.8 else pick.choice(words)]
        elif not field.is_repeated:
            part = value
        elif not value:
            part = value.add()
        elif (way := pick.random()) < 0.07:
            return value.pop(pick.randrange(len(value)))
        else:
            part = pick.choice(value)
            if way < 0.14:
                return value.append(part)


@functools.cache
def _fields_of(descriptor):
    return list(descriptor.fields)


def _scalar_field(pick, part, field, words):
    value = getattr(part, field.name)
    if not field.is_repeated:
        return setattr(part, field.name, _scalar(pick, field, value, words))
    items, way = list(value), pick.random()
    if items and way < 0.25:
        listed(pick, items)
    elif items and way < 0.8:
        at = pick.randrange(len(items))
        items[at] = _scalar(pick, field, items[at], words)
    else:
        blank = {FieldDescriptor.TYPE_STRING: "", FieldDescriptor.TYPE_BYTES: b""}.get(field.type, 0)
        items += [_scalar(pick, field, blank, words)] * pick.choice([1, 1, 1, 2, 70])
    del value[:]
    return value.extend(items)


def _scalar(pick, field, old, words):
    match field.type:
        case FieldDescriptor.TYPE_STRING:
            return text(pick, old, words)
        case FieldDescriptor.TYPE_BYTES:
            return raw(pick, old)
        case FieldDescriptor.TYPE_BOOL:
            return not old
        case FieldDescriptor.TYPE_FLOAT | FieldDescriptor.TYPE_DOUBLE:
            return pick.choice(FLOATS)
        case FieldDescriptor.TYPE_ENUM:
            return pick.randrange(-1, 15)
    bits = 32 if field.cpp_type in (FieldDescriptor.CPPTYPE_INT32, FieldDescriptor.CPPTYPE_UINT32) else 64
    is_unsigned = field.cpp_type in (FieldDescriptor.CPPTYPE_UINT32, FieldDescriptor.CPPTYPE_UINT64)
    lowest = 0 if is_unsigned else -(2 ** (bits - 1))
    return (integer(pick, old) - lowest) % 2**bits + lowest
