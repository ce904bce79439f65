// Sets of the types that JSON Schema gives to values.
#pragma once

typedef unsigned value_types;

enum {
  TYPE_STRING = 1,
  TYPE_NULL = 2,
  TYPE_BOOLEAN = 4,
  TYPE_INTEGER = 8,
  TYPE_FRACTION = 16,  // any other number
  TYPE_ARRAY = 32,
  TYPE_OBJECT = 64,
  ANY_TYPE = 127,
  TYPE_NUMBER = TYPE_INTEGER | TYPE_FRACTION,
  TYPE_SCALAR = ANY_TYPE & ~(TYPE_ARRAY | TYPE_OBJECT),
};

// The types for a value of a schema's "type", in upper or lower case, or 0 if it is unknown.
value_types type_named(const char *name);
