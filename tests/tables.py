"""Read what a reader gives as plain lists."""

import json

from chakra_tools.byte_stream import ReadOptions

OPTIONS = ReadOptions(False, None)


def rows(table, *columns):
    """Return a tuple for each row: its name, if it has one, and then these columns."""
    values = zip(*(getattr(table, column).tolist() for column in columns), strict=True)
    if not hasattr(table, "name_of"):
        return list(values)
    return [(table.name_of(row), *of_row) for row, of_row in enumerate(values)]


def counts(notes):
    return {note.key: note.count for note in notes}


def shapes_of(trace):
    """Return the shapes and the types of each operator's inputs, or None."""
    signatures = [trace.shapes[index].signature if index >= 0 else None for index in trace.operators.operator]
    return [one and (json.loads(bytes(one.input_shapes)), json.loads(bytes(one.input_types))) for one in signatures]


def json_file(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(content))
    return path
