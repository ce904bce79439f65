"""Random schemas, values and patterns, from so few names and numbers that they often match."""

KEYS = ["a", "b", "c", 'a"b']
NUMBERS = [0, 1, 2, 3, 6, 10, 12, 99, 100, -1, -3, -10, 0.5, 1.5, 2.25, -0.5, 0.001, 1234.5]
STRINGS = ["", "a", "b", "ab", "abc", "ba", "cab", "aaaa", "12", "a b"]
STRINGS += ["é", "😀", 'a"', "a\\b", "\tb"]
TYPES = ["null", "boolean", "integer", "number", "string", "array", "object"]


def draw_value(rng, depth=2):
    kind = rng.randrange(7 if depth else 5)
    if kind < 5:
        return rng.choice([[None, True, False], NUMBERS, NUMBERS, STRINGS, STRINGS][kind])
    if kind == 5:
        return [draw_value(rng, depth - 1) for _ in range(rng.randrange(4))]
    return {key: draw_value(rng, depth - 1) for key in rng.sample(KEYS, rng.randrange(4))}


def draw_pattern(rng, depth=2):
    """One that means the same to ECMA-262 and to Python, on the texts that the tests compare."""
    parts = []
    for _ in range(rng.randint(1, 3)):
        kind = rng.randrange(12 if depth else 9)
        if kind < 7:
            atom = rng.choice(["a", "b", "c", "[ab]", "[^a]", "é", "\\\\", '"', "[0-9]", " "])
        elif kind < 9:
            parts.append(rng.choice(["^", "(?![^\n]|\n)"]))  # Python's $ also takes a last newline
            continue
        elif kind == 9:
            parts.append(f"(?{rng.choice('=!')}{draw_pattern(rng, depth - 1)})")
            continue
        else:
            atom = f"({draw_pattern(rng, depth - 1)}|{draw_pattern(rng, depth - 1)})"
        parts.append(atom + rng.choice(["", "", "", "*", "+", "?", "{2}", "{0,2}", "{2,}", "+?"]))
    return "".join(parts)


def draw_schema(rng, depth=2, may_refer=True):
    """Its keywords are mostly for one type, beside any that combine schemas."""
    if rng.random() < 0.06:
        return rng.random() < 0.7

    def inner():
        return draw_schema(rng, depth - 1, may_refer) if depth else {"type": rng.choice(TYPES)}

    def several():
        return [inner() for _ in range(rng.randint(1, 3))]

    def count():
        return rng.randrange(4)

    def number():
        return rng.choice(NUMBERS)

    def keys():
        return rng.sample(KEYS, rng.randint(1, 2))

    bounds = dict.fromkeys(["minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"], number)
    bounds["multipleOf"] = lambda: rng.choice([2, 3, 5, 0.5, 0.01, 1.5])
    by_type = {
        "integer": bounds,
        "number": bounds,
        "string": {"minLength": count, "maxLength": count, "pattern": lambda: draw_pattern(rng, 1)},
        "array": {"items": inner, "prefixItems": several, "minItems": count, "maxItems": count},
        "object": {
            "properties": lambda: {key: inner() for key in keys()},
            "required": keys,
            "additionalProperties": inner,
            "patternProperties": lambda: {rng.choice(["^a", "b", "^[bc]+"]): inner()},
            "propertyNames": lambda: rng.choice([{"maxLength": 1}, {"enum": keys()}]),
            "minProperties": count,
            "maxProperties": count,
            "dependentRequired": lambda: {rng.choice(KEYS): keys()},
        },
    }
    kind = rng.choice([*TYPES, "object", "object", "string"])
    schema = {key: make() for key, make in by_type.get(kind, {}).items() if rng.random() < 0.3}
    if rng.random() < 0.7:
        schema["type"] = kind if rng.random() < 0.7 else sorted({kind, rng.choice(TYPES)})
    others = {
        "enum": lambda: [draw_value(rng, 1) for _ in range(rng.randint(1, 6))],
        "const": lambda: draw_value(rng, 1),
    }
    if depth:
        others |= dict.fromkeys(["anyOf", "oneOf", "allOf"], several) | {"not": inner, "if": inner}
    if may_refer:
        others["$ref"] = lambda: "#/$defs/shared"
    schema |= {key: make() for key, make in others.items() if rng.random() < 0.09}
    if "if" in schema:
        schema |= {key: inner() for key in ("then", "else") if rng.random() < 0.7}
    if "properties" in schema or "patternProperties" in schema:
        schema.setdefault("additionalProperties", True)  # or a reply would have no other keys
    return schema


def draw_set(rng):
    """Unique scalars, mostly of so few values that a list could use them all."""
    items = rng.choice(
        [
            {"enum": [draw_value(rng, 0) for _ in range(rng.randint(1, 20))]},
            {"type": "integer", "minimum": -1, "maximum": rng.choice([1, 3, 12])},
            {"type": "number", "minimum": 0, "maximum": 2, "multipleOf": 0.5},
            {"type": "string", "pattern": '^[aé"]*$', "maxLength": rng.randrange(3)},
            {"type": rng.sample(TYPES[:5], rng.randint(1, 2))},
            {"type": TYPES[:5], "allOf": [draw_schema(rng, 1, may_refer=False)]},
        ]
    )
    counts = {key: rng.randrange(6) for key in ("minItems", "maxItems") if rng.random() < 0.3}
    schema = {"type": "array", "items": items, "uniqueItems": True} | counts
    return {"anyOf": [schema, draw_set(rng)]} if rng.random() < 0.2 else schema


def draw_document(rng):
    root = draw_schema(rng)
    root = root if isinstance(root, dict) else {"allOf": [root]}
    shared = draw_schema(rng, 1, may_refer=False)
    if rng.random() < 0.3:
        shared = {"anyOf": [shared, {"type": "array", "items": {"$ref": "#"}}]}
    return root | {"$defs": {"shared": shared}}
